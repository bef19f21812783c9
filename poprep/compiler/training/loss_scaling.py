"""The number that backpropagation starts from, and its automatic adjustment."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import cast

import numpy as np

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Tensor
from ipusim.ops.collective import AllReduce
from ipusim.ops.elementwise import Abs, Equal, Maximum, where
from ipusim.ops.scaling import AsHalf
from ipusim.ops.shape import reduce_sum
from ipusim.ops.slicing import Concat, trim
from ipusim.site import Site
from ipusim.state import Role, Variable
from ipusim.types import FLOAT16, FLOAT32, FORMATS, HALVES, INT32, TensorType
from ipusim.value import Value, full
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import Optimizer
from poprep.compiler.training.editing import assign, downstream, drain, kind_of, user_ops
from poprep.compiler.training.hyperparameters import hyperparameter, loss_scale_name, within_float16
from poprep.compiler.training.model import Model
from poprep.compiler.training.run import Run
from poprep.compiler.training.settings import AutomaticScaling, StepSettings
from poprep.compiler.training.sharding import add_state
from poprep_collectives import Grouping

_PREFIX = "[AutomaticLossScale transform]"
# Beyond this scale even float16's smallest number overflows. Gradients of zero would double the scale for ever.
_LARGEST_SCALE = 2.0**40
_SMALLEST_FACTOR = 2.0**-100
_UNTRACKED = ("view", "batch_norm", "likelihood", "loss")


def check_automatic_scaling(settings: StepSettings) -> None:
    """Refuse automatic loss scaling where PopART does."""
    if not (scaling := settings.automatic_scaling):
        return
    if not settings.optimizer:
        raise popart_exception(f"{_PREFIX} Turn it off for inference. Only compatible when doing training")
    if settings.has_stale_weights:
        raise popart_exception(
            f"{_PREFIX} Automatic loss scaling is not currently supported when the 'enablePipelining' SessionOption "
            "is set to 'true', but the 'enableGradientAccumulation' SessionOption is set to 'false'"
        )
    if settings.optimizer.loss_scale.const:
        raise popart_exception(
            f"{_PREFIX} Give 'lossScaling' as (value, False). The optimizer must have non-const loss scaling"
        )
    if not 0 <= scaling.edge <= 1:
        raise popart_exception(f"{_PREFIX} Out of range value for 'binEdgeLocation'. {scaling.edge} is not in [0, 1].")
    if not 0 <= scaling.threshold <= 1:
        raise popart_exception(
            f"Out of range value for 'thresholdUpperCountProportion'. {scaling.threshold} is not in [0, 1]."
        )
    if scaling.period < 1:
        raise popart_exception(f"{_PREFIX} Out of range value for 'updatePeriod'. {scaling.period} is less than 1.")


class LossScale:
    """The optimizer's loss scale."""

    def __init__(self, run: Run, optimizer: Optimizer, loss: Tensor, keep_float32: bool) -> None:
        self.run = run
        self.loss = loss
        # PopART rounds the scale to a float16 loss's type. No other type has that rule, or needs it.
        self.dtype = FLOAT16 if loss.dtype == FLOAT16 and not keep_float32 else FLOAT32
        self.optimizer = within_float16(optimizer) if self.dtype == FLOAT16 else optimizer
        """The optimizer, with the scale that is in use."""
        self.setting = self.optimizer.loss_scale
        if self.setting != optimizer.loss_scale:  # The variable tells the host to limit a new optimizer's scale too.
            self._variable()

    def seed(self) -> Value:
        """Return the gradient of the loss."""
        scale = self._scale()
        if self.dtype == FLOAT32 and self.loss.dtype in HALVES:
            scale = AsHalf(self.loss.dtype)(scale)
        return scale.astype(self.loss.dtype).reshape(self.loss.shape)

    def in_use(self, x: Value, power: int) -> Value:
        """Adjust a hyper-parameter that is proportional to this power of the loss scale."""
        return x

    def watched(self, weights: Collection[Tensor]) -> list[Tensor]:
        """The tensors whose gradients `watch` needs."""
        return []

    def watch(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Add to the micro-batch whatever `adjust` needs."""

    def adjust(self, site: Site) -> None:
        """Add to the batch, after the updates, the choice of the next scale."""

    def _scale(self) -> Value:
        return self._given()

    def _given(self) -> Value:
        if self.setting.const:
            return full((), self.dtype, float(np.array(self.setting.value, self.dtype)))
        return self._variable()

    def _variable(self) -> Value:
        return hyperparameter(self.run.ir, loss_scale_name(self.loss.dtype), self.setting.value, self.dtype)


class AutomaticLossScale(LossScale):
    """The optimizer's loss scale times a factor, which is halved when gradients near overflow and else doubled."""

    def __init__(self, model: Model, run: Run, settings: StepSettings, loss: Tensor) -> None:
        assert settings.optimizer and settings.automatic_scaling
        super().__init__(run, settings.optimizer, loss, keep_float32=True)
        self.model = model
        self.scaling: AutomaticScaling = settings.automatic_scaling
        self.factor = self._add(reserved.LOSS_SCALE_FACTOR, TensorType((), FLOAT32), 1)
        self.counts = self._add(reserved.LOSS_SCALE_STATISTICS, TensorType([2], FLOAT32), 0, "accumulator")
        """How many of this batch's magnitudes were small, and how many large."""
        self.tracked: list[Tensor] = []

    def in_use(self, x: Value, power: int) -> Value:
        """Multiply or divide by the current factor, according to the sign of `power`."""
        return x * self.factor if power > 0 else x / self.factor if power < 0 else x

    def watched(self, weights: Collection[Tensor]) -> list[Tensor]:
        """Choose the 16-bit tensors whose gradients are tracked."""
        if isinstance(self.scaling.tracked, tuple):
            if unknown := [name for name in self.scaling.tracked if name not in self.run.tensors]:
                raise popart_exception(f"{_PREFIX} toTrackTensors names {unknown}, which the model does not have.")
            named = (self.run.tensors[name] for name in self.scaling.tracked)
            inputs = [self.run.gathered.get(x, x) for x in named]
        else:
            reached = downstream(self.run.micro_batch, weights)
            inputs = [x for x in _tracked_inputs(self.run.micro_batch, self.scaling.tracked) if x in reached]
        self.tracked = [x for x in dict.fromkeys(inputs) if x.dtype in HALVES]
        return self.tracked

    def watch(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Count the tracked gradients' small and large magnitudes."""
        found = [gradients[x] for x in self.tracked if x in gradients]
        if not found:
            raise popart_exception(
                f"Loss scaling is for 16-bit models. {_PREFIX} No tracked gradient tensors of type fp16 were found."
            )
        for gradient in found:
            assert gradient.producer
            with self.run.micro_batch.building(gradient.producer.site):
                # Counting the small ones makes a NaN count as large.
                edge = FORMATS[gradient.dtype].largest * self.scaling.edge
                small = reduce_sum((Abs()(gradient) < edge).astype(INT32)).reshape([1])
                assign(self.counts, self.counts + Concat(0)(small, gradient.type.size - small).astype(FLOAT32))

    def adjust(self, site: Site) -> None:
        """Sum the counts over all replicas, and halve or double the factor."""
        with self.run.batch.building(site):
            everyone = Grouping.strided(self.run.ir.replicas)
            counts = drain(self.counts)
            counts = AllReduce(everyone)(counts) if everyone.size > 1 else counts
            large = trim(counts, 0, 1, 2).reshape(())
            halved = Maximum()(self.factor / 2, self.factor.lift(_SMALLEST_FACTOR))
            raised = where(Abs()(self._given() * self.factor) < _LARGEST_SCALE, self.factor * 2, halved)
            factor = where(large > reduce_sum(counts) * self.scaling.threshold, halved, raised)
            assign(self.factor, factor if self.scaling.period == 1 else where(self._is_due(), factor, self.factor))

    def _scale(self) -> Value:
        scale = self._given() * self.factor
        self.run.tensors[reserved.FINAL_LOSS_SCALE] = cast(Tensor, scale)
        return scale

    def _is_due(self) -> Value:
        """True for the first update, and for every `period`-th after it."""
        counter = self._add(reserved.LOSS_SCALE_COUNTER, TensorType((), INT32), -1)
        count = where(counter < self.scaling.period - 1, counter + 1, 0)
        assign(counter, count)
        return Equal()(count, count.lift(0))

    def _add(self, name: str, type: TensorType, initial: float, role: Role = "loss_scale") -> Tensor:
        return add_state(self.model, Variable(name, type, Grouping.strided(self.run.ir.replicas), role=role), initial)


def _tracked_inputs(graph: Graph, which: str) -> list[Tensor]:
    """The inputs of the ops whose gradients are tracked.

    Like PopART, "all" leaves out ops that only move values, batch norms, and losses with the softmax before them.
    """
    inputs = []
    for nodes in user_ops(graph):
        kind, made = kind_of(nodes[0]), {y for node in nodes for y in node.outputs}
        readers = {kind_of(reader) for y in made for reader in y.consumers if reader not in nodes}
        is_part_of_loss = kind == "softmax" and readers == {"likelihood"}
        if kind == "product" or (which == "all" and kind not in _UNTRACKED and not is_part_of_loss):
            inputs += [x for node in nodes for x in node.inputs if x not in made]
    return inputs
