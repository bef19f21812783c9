"""The loops of one `run`: batches, each of micro-batches and then a weight update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, cast

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Tensor
from ipusim.ops.control import Loop
from ipusim.ops.transfer import HostStore
from ipusim.site import Site
from ipusim.state import Stream
from ipusim.types import is_float
from ipusim.value import Value, full, zeros_like
from poprep.autodiff import backpropagate
from poprep.optimizers.base import Optimizer
from poprep.training.model import Model
from poprep.training.update import UpdateSettings, WeightUpdate, assign

GRADIENT_PREFIX = "Gradient___"

AnchorKind = Literal["all", "final", "sum"]


@dataclass(frozen=True)
class StepSettings:
    batches: int = 1
    anchors: Mapping[str, AnchorKind] = field(default_factory=dict)
    loss: str | None = None
    optimizer: Optimizer | None = None
    update: UpdateSettings = field(default_factory=UpdateSettings)


def anchor_stream(name: str) -> str:
    """An input can be anchored too, so output streams have names of their own."""
    return f"anchor:{name}"


def build_step(model: Model, settings: StepSettings) -> None:
    """Complete `model.ir`, so that its main graph is one `run`."""
    ir, micro_batch = model.ir, model.graph
    batch = ir.add_graph("batch")
    batch.add(Loop(micro_batch, settings.update.accumulation), [])
    if settings.optimizer:
        _add_training(model, settings, settings.optimizer, batch)
    stored_last = {name: _add_anchor(model, name, kind) for name, kind in settings.anchors.items()}
    ir.main.add(Loop(batch, settings.batches), [])
    for name, tensor in stored_last.items():
        if tensor:
            ir.main.add(HostStore(anchor_stream(name), tensor.type), [tensor])


def _add_training(model: Model, settings: StepSettings, optimizer: Optimizer, batch: Graph) -> None:
    graph, loss = model.graph, model.tensors.get(settings.loss or "")
    if loss is None or loss.type.size != 1:
        raise popart_exception(f"The loss, '{settings.loss}', must be a tensor of the model with one element.")
    weights = [x for x in model.ir.variables() if is_float(x.dtype)]
    anchored = [x for name, x in model.tensors.items() if GRADIENT_PREFIX + name in settings.anchors]
    nodes = graph.schedule()
    with graph.building(Site(part="backward")):
        seed = full(loss.shape, loss.dtype, optimizer.loss_scale)
    gradients = backpropagate(nodes, {loss: seed}, [*weights, *anchored], graph)
    model.tensors.update({GRADIENT_PREFIX + x.id: gradient for x, gradient in gradients.items()})
    for weight in (weight for weight in weights if weight in gradients):
        update = WeightUpdate(weight, settings.update)
        with graph.building(Site(part="update")):
            gradient = update.accumulate(gradients[weight])
        with (batch if settings.update.accumulation > 1 else graph).building(Site(part="update")):
            update.apply(optimizer, gradient)


def _add_anchor(model: Model, name: str, kind: AnchorKind) -> Tensor | None:
    """Store the tensor in each micro-batch, or return the tensor of the main graph to store after the last."""
    if name not in model.tensors:
        raise popart_exception(f"Anchor tensor '{name}' is not a tensor of the model, or has no gradient.")
    tensor, ir = model.tensors[name], model.ir
    ir.streams[anchor_stream(name)] = Stream(anchor_stream(name), tensor.type, "out")
    if kind == "all":
        model.graph.add(HostStore(anchor_stream(name), tensor.type), [tensor])
        return None
    if kind == "final" and tensor.variable:
        return tensor
    with ir.main.building():
        kept: Value = zeros_like(tensor)
    with model.graph.building():
        assign(kept, kept + tensor if kind == "sum" else tensor)
    return cast(Tensor, kept)
