"""Choosing the forward ops whose outputs a device would drop, and make again for the backward pass."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Node
from ipusim.ops.shape import Identity, Reshape, Transpose
from poprep.compiler.training.editing import has_effect, kind_of, user_ops
from poprep.compiler.training.partition import crossing
from poprep.compiler.training.settings import Recomputation, StepSettings

Ops = list[list[Node]]
_ALIASES = (Identity, Reshape, Transpose)


def mark_recomputation(graph: Graph, settings: StepSettings) -> None:
    """Set `Site.recompute`, from the user's marks or by the automatic strategy."""
    ops = user_ops(graph)
    marked = [nodes for nodes in ops if nodes[0].notes.get("recompute") == "Recompute"]
    if marked and settings.placement.pipelining == "implicit":
        raise popart_exception(
            "When pipelining is enabled, user annotation for recomputation is not allowed. Use "
            "RecomputationType.Pipeline with checkpointOutput, or explicit pipelining."
        )
    if not settings.optimizer:
        return
    if marked and settings.recomputation:
        raise popart_exception("A mixture of auto and manual recomputation is not supported")
    for nodes in _choose(ops, settings.recomputation) if settings.recomputation else marked:
        for node in nodes:
            if not (has_effect(node) or _is_checkpoint(node)):
                node.site = replace(node.site, recompute=True)


def keep_aliased_outputs(graph: Graph) -> None:
    """A checkpoint or a reshape has no memory of its own, so keeping its output means keeping what it is a view of."""
    for nodes in user_ops(graph):
        site = nodes[-1].site
        if site.part == "forward" and not site.recompute and all(isinstance(node.op, _ALIASES) for node in nodes):
            node = nodes[-1]
            while isinstance(node.op, _ALIASES) and (producer := node.inputs[0].producer):
                node = producer
                node.site = replace(node.site, recompute=False, off_chip=site.off_chip or node.site.off_chip)


def _choose(ops: Ops, strategy: Recomputation) -> Ops:
    if strategy == "norms":
        return [nodes for nodes in ops if kind_of(nodes[0]) in ("norm", "batch_norm")]
    if strategy == "standard":
        return _between_smallest_live_sets(ops)
    if strategy == "all" or not ops:
        return ops
    # The last stage's backward pass follows at once, so what comes after its last checkpoint is simply kept.
    last = max(nodes[0].site.stage or 0 for nodes in ops)
    final = [index for index, nodes in enumerate(ops) if (nodes[0].site.stage or 0) == last]
    checkpoint = max((index for index in final if any(map(_is_checkpoint, ops[index]))), default=-1)
    kept = {index for index in final if index > checkpoint}
    return [nodes for index, nodes in enumerate(ops) if index not in kept]


def _between_smallest_live_sets(ops: Ops) -> Ops:
    """Cut n ops into about √n intervals of equal bytes, keep the smallest live set of each, and all after the last."""
    sizes = np.array([sum(y.type.nbytes for node in nodes for y in node.outputs) for nodes in ops])
    if not sizes.any():
        return []
    live = crossing(ops)
    intervals = math.isqrt(len(ops))
    interval_of = (np.cumsum(sizes) - sizes) * intervals // sizes.sum()
    cuts = [
        min(np.flatnonzero(interval_of[:-1] == interval)[::-1], key=lambda cut: sizes[live[cut]].sum())
        for interval in np.unique(interval_of[:-1])
    ]
    kept = {index for cut in cuts for index in live[cut]}
    return [nodes for index, nodes in enumerate(ops[: max(cuts, default=0)]) if index not in kept]


def _is_checkpoint(node: Node) -> bool:
    return bool(node.notes.get("checkpoint")) or node.notes.get("recompute") == "Checkpoint"
