"""From a forward model to the Program of one `run`."""

from __future__ import annotations

from dataclasses import replace

from ipusim.errors import popart_exception
from ipusim.graph import Tensor
from ipusim.lowering import lower
from ipusim.ops.ranges import CheckRange
from ipusim.ops.shape import Identity
from ipusim.program import Execution, Program
from poprep.compiler import reserved
from poprep.compiler.training.anchors import close_with_anchors
from poprep.compiler.training.averaging import find_averages, update_averages
from poprep.compiler.training.copies import insert_copies
from poprep.compiler.training.editing import prune
from poprep.compiler.training.learning import add_training, find_loss, fuse_softmax_losses
from poprep.compiler.training.loss_scaling import check_automatic_scaling
from poprep.compiler.training.model import Model
from poprep.compiler.training.pipeline import total_stages
from poprep.compiler.training.placement import place
from poprep.compiler.training.recomputation import keep_aliased_outputs, mark_recomputation
from poprep.compiler.training.run import Run
from poprep.compiler.training.settings import StepSettings
from poprep.compiler.training.sharding import locate_weights, mark_off_chip_activations

FORWARD_ONLY = "implicitPipeliningFwdOnly"


def build_program(model: Model, settings: StepSettings) -> Program:
    """Complete `model.ir`, so that its main graph is one `run`, and lower it."""
    if settings.batching.accumulation and not settings.optimizer:
        raise popart_exception(
            "Gradient Accumulation only available when training. Turn enableGradientAccumulation off for inference."
        )
    check_automatic_scaling(settings)
    if sequences := sorted(model.sequences.intersection(settings.anchors)):
        raise popart_exception(
            f"The anchor '{sequences[0]}' is a sequence, but an anchor must be one tensor. Take its tensors out with "
            "SequenceAt or ConcatFromSequence, and anchor those."
        )
    tensors = dict(model.tensors)
    if settings.placement.pipelining:  # A tensor restored from a stash equals the original.
        tensors |= {reserved.RESTORED + name: x for name, x in model.tensors.items()}
    if settings.anchors.keys() <= model.ir.streams.keys():
        _let_labels_pass([tensors[name] for name in settings.anchors])
    extent = place(model.graph, settings)
    mark_recomputation(model.graph, settings)
    needed = {tensors[name] for name in settings.anchors if name in tensors}
    if settings.optimizer:
        needed.add(loss := find_loss(model, settings.loss))
        fuse_softmax_losses(model.graph, loss)
    prune(model.graph, needed)
    forward_only = _forward_only_run(model, tensors, settings) if settings.forward_only else None
    averages = find_averages(model)
    locate_weights(model, settings.locations)
    if forward_only:
        forward_only.gather_weights()
        close_with_anchors(forward_only, {name: x for name, x in settings.anchors.items() if name in tensors})

    run = Run(model.graph, tensors, settings.batches, settings.batching.accumulation)
    run.gather_weights()
    execution = add_training(model, run, settings, extent) if settings.optimizer else Execution()
    update_averages(run, averages)
    mark_off_chip_activations(model.graph, settings.locations)
    keep_aliased_outputs(model.graph)
    close_with_anchors(run, settings.anchors)
    if settings.placement.mode != "off":
        for graph in model.ir.graphs.values():
            insert_copies(graph)
    execution = replace(
        execution,
        batches=settings.batches,
        accumulation=settings.batching.micro_batches,
        pipeline_stages=total_stages(extent.stages, settings),
        phases=total_stages(extent.phases, settings),
    )
    return replace(lower(model.ir), execution=execution)


def _let_labels_pass(anchored: list[Tensor]) -> None:
    """A session that returns only its own inputs is a test of feeding, and PopART's have labels out of range."""
    for node in (node for x in anchored for node in x.consumers):
        if isinstance(node.op, CheckRange) and node.op.noun == "label":
            node.op = Identity()


def _forward_only_run(model: Model, tensors: dict[str, Tensor], settings: StepSettings) -> Run:
    """Start an entry that takes the same inputs through a copy of the forward pass."""
    graph = model.ir.add_graph("forward_only")
    copies: dict[Tensor, Tensor] = {}
    for node in model.graph.schedule():
        clone = graph.clone_node(node, [copies.get(x, x) for x in node.inputs], replace(node.site, recompute=False))
        copies.update(zip(node.outputs, clone.outputs))
    micro_batches = settings.batches * settings.batching.micro_batches
    return Run(graph, {name: copies.get(x, x) for name, x in tensors.items()}, micro_batches, None, FORWARD_ONLY)
