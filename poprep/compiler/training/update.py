"""One weight's update: accumulation, the reduction over replicas, and sharding. Its rule sees none of these."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np

from ipusim.graph import Tensor
from ipusim.ops.collective import AllReduce, ReduceScatter, gather_shards
from ipusim.ops.shape import Identity, reduce_sum
from ipusim.site import Site
from ipusim.state import Variable
from ipusim.types import FLOAT32, TensorType
from ipusim.value import Value
from poprep.compiler.optimizers.base import WEIGHT, State
from poprep.compiler.optimizers.hyper import Scalar, plus, times
from poprep.compiler.training.editing import assign, drain
from poprep.compiler.training.hyperparameters import hyperparameter, hyperparameter_name
from poprep.compiler.training.loss_scaling import LossScale
from poprep.compiler.training.model import Model
from poprep.compiler.training.run import Run
from poprep.compiler.training.settings import StepSettings
from poprep.compiler.training.sharding import add_state, located, own_shard, shard_count, shard_grouping, variable_of
from poprep_collectives import Grouping, Operator


class WeightUpdate:
    """Creates one weight's optimizer variables, and implements `Tensors` for its rule.

    Sharding changes no bit: a reduce-scatter sums in the all-reduce's order, rules are elementwise, and norms are taken
    of gathered tensors.
    """

    def __init__(
        self, model: Model, run: Run, settings: StepSettings, loss_scale: LossScale, weight: Tensor, site: Site
    ) -> None:
        self.model, self.run, self.settings, self.loss_scale = model, run, settings, loss_scale
        self.optimizer = loss_scale.optimizer
        self.weight = weight
        self.site = site
        """Where a micro-batch's gradient is complete."""
        self.applying = site if run.accumulation is None else replace(site, stage=None)
        """Where the rule runs. With accumulation that is after a pipeline has drained."""
        self.rule = self.optimizer.rule(weight.id, settings.batching)
        variable = variable_of(weight)
        self.shape = variable.whole_shape
        self.whole = replace(variable, type=TensorType(self.shape, weight.dtype), sharded=False, shards=1)
        self.summed_over = variable.grouping
        self.variables = {WEIGHT: weight}
        for state in self.rule.states:
            self.variables[state.name] = self._add_state(state)
        deciding = [self.variables[state.name] for state in self.rule.states if not state.scalar] or [weight]
        self.sharded_over = next(filter(None, (shard_grouping(variable_of(x)) for x in deciding)), None)
        """The rule runs on shards if its state is sharded, or if it has none and the weight is."""
        self.accumulator = self._add_accumulator() if run.accumulation and self.rule.accumulator else None
        self.hyperparameters = {
            stem: hyperparameter(run.ir, hyperparameter_name(stem, weight, self.optimizer), setting.value, FLOAT32)
            for stem, setting in self.rule.hyperparameters.items()
            if not setting.const
        }
        self.gradient = cache(self._reduced_gradient)
        self._local_gradient: Value | None = None
        self._values: dict[str, Value] = {}

    def accumulate(self, gradient: Value, running_share: Value | None) -> None:
        """Take a micro-batch's gradient. For a running mean, `running_share` is its share in the mean so far."""
        self._local_gradient = gradient
        if (total := self.accumulator) and running_share and not self.rule.sums_gradients:
            mean = total.astype(FLOAT32) * (1 - running_share) + gradient.astype(FLOAT32) * running_share
            assign(total, mean.astype(total.dtype))
        elif total:
            dtype = total.dtype if total.dtype == gradient.dtype else FLOAT32
            assign(total, (total.astype(dtype) + gradient.astype(dtype)).astype(total.dtype))
        for state in (state for state in self.rule.states if state.collects):
            total = self.run.gather(self.variables[state.name], self.site)
            factor = self.scalar(cast(str, state.collects))
            added = plus(total.astype(FLOAT32), times(gradient.astype(FLOAT32), 1 / self.summed_over.count), factor)
            assign(total, added.astype(total.dtype))

    def read(self, name: str) -> Value:
        """Return a variable in float32, whole or as a shard according to `sharded_over`."""
        if name not in self._values:
            self._values[name] = Identity()(self._load(name)).astype(FLOAT32)  # It must not see later writes.
        return self._values[name]

    def write(self, name: str, value: Value) -> Value:
        """Round and store a value, in the variable's own sharding."""
        variable = self.variables[name]
        stored = value.astype(variable.dtype)
        assign(variable, self._converted(stored, self._form(name), shard_grouping(variable_of(variable))))
        self._values[name] = stored.astype(FLOAT32)
        return self._values[name]

    def scalar(self, stem: str) -> Scalar:
        """Return a number if the hyper-parameter is fixed, and otherwise its variable."""
        setting = self.rule.hyperparameters[stem]
        if setting.fixed:
            return np.float32(setting.value)
        return self.loss_scale.in_use(self.hyperparameters[stem], setting.scale_power)

    def square_sum(self, x: Value) -> Value:
        """Gather `x` if it is a shard, and sum its squares."""
        x = self._converted(x, self.sharded_over, None)
        return reduce_sum(x * x)

    def _reduced_gradient(self) -> Value:
        assert self._local_gradient
        is_mean = self.settings.batching.reduction == "running_mean" and not self.rule.sums_gradients
        local = drain(self.accumulator) if self.accumulator else self._local_gradient
        total = self._reduce(local, Operator.MEAN if is_mean else Operator.ADD).astype(FLOAT32)
        return times(total, 1 / self.summed_over.count) if is_mean and self.optimizer.joins_groups else total

    def _reduce(self, x: Value, operator: Operator) -> Value:
        """`x` goes straight into the collective, so the engine can fold it as soon as a replica has made it."""
        if self.sharded_over == self.summed_over:
            return ReduceScatter(self.summed_over, operator, sharding=True)(x)
        total = AllReduce(self.summed_over, operator)(x) if self.summed_over.size > 1 else x
        return self._converted(total, None, self.sharded_over)

    def _load(self, name: str) -> Value:
        variable = self.variables[name]
        if any(state.name == name and state.collects for state in self.rule.states):
            # The rule expects the sum of all replicas' copies. A group's sum is scaled up to that, and to make up for
            # it `accumulate` has scaled the gradients down.
            total = self._reduce(self.run.gathered.get(variable, variable), Operator.ADD)
            return times(total.astype(FLOAT32), self.summed_over.count)
        if self._form(name) is None and variable in self.run.gathered:
            return self.run.gathered[variable]
        return self._converted(variable, shard_grouping(variable_of(variable)), self._form(name))

    def _form(self, name: str) -> Grouping | None:
        """How the rule's view of a variable is sharded."""
        return None if any(state.name == name and state.scalar for state in self.rule.states) else self.sharded_over

    def _converted(self, x: Value, old: Grouping | None, new: Grouping | None) -> Value:
        if old == new:
            return x
        x = gather_shards(x, old, self.shape) if old else x
        return own_shard(x, new) if new else x

    def _add_state(self, state: State) -> Tensor:
        name = state.name.format(self.weight.id)
        type = TensorType(() if state.scalar else self.shape, state.dtype or self.weight.dtype)
        variable = replace(self.whole, name=name, type=type, role="optimizer_state")
        location = self.settings.locations.of(name, "optimizer_state")
        initial = state.initial(cast(np.ndarray, self.weight.data)) if callable(state.initial) else state.initial
        return add_state(self.model, located(variable, location, shard_count(variable, location)), initial)

    def _add_accumulator(self) -> Tensor:
        """It is never sharded: that would need a collective in every micro-batch, and change the order of the sum."""
        name = cast(str, self.rule.accumulator).format(self.weight.id)
        type = TensorType(self.shape, self.optimizer.accumulator_dtype or self.weight.dtype)
        variable = Variable(name, type, Grouping.strided(self.run.ir.replicas), role="accumulator", ipu=self.whole.ipu)
        return add_state(self.model, located(variable, self.settings.locations.of(name, "accumulator")), 0)

    @property
    def accumulator_shards(self) -> int:
        """Over how many replicas a device would shard the accumulator."""
        if not self.accumulator:
            return 1
        return shard_count(self.whole, self.settings.locations.of(self.accumulator.id, "accumulator"))
