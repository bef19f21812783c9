"""Cutting the schedule of the user's ops into parts of about equal memory, for IPUs or for execution phases."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Node, Tensor
from poprep.compiler.training.editing import downstream
from poprep.compiler.training.settings import StepSettings

Ops = Sequence[Sequence[Node]]


def costs(ops: Ops, settings: StepSettings) -> np.ndarray:
    """The bytes that each op brings to its IPU: its weights, their accumulators, and what training must keep."""
    counted: set[Tensor] = set()
    copies = 2 if settings.batching.accumulation else 1
    result = []
    for nodes in ops:
        held = {x for node in nodes for x in node.inputs if x.data is not None} - counted
        counted |= held
        kept = sum(y.type.nbytes for node in nodes for y in node.outputs) if settings.optimizer else 0
        result.append(copies * sum(x.type.nbytes for x in held) + kept)
    return np.array(result, float) if any(result) else np.ones(len(ops))


def crossing(ops: Ops) -> list[list[int]]:
    """For the cut after each op, the ops up to it whose outputs are read after it."""
    index_of = {node: index for index, nodes in enumerate(ops) for node in nodes}
    result: list[list[int]] = [[] for _ in ops]
    for index, nodes in enumerate(ops):
        readers = (index_of.get(reader, 0) for node in nodes for y in node.outputs for reader in y.consumers)
        for cut in range(index, max(readers, default=0)):
            result[cut].append(index)
    return result


def split_over_ipus(graph: Graph, ops: Ops, settings: StepSettings) -> np.ndarray:
    """Return each op's IPU. Cuts fall where the model narrows to one op, nearest to the wanted shares."""
    ipus, ratios = settings.placement.ipus, settings.placement.split_ratios
    if ratios and (len(ratios) != ipus or min(ratios) <= 0):
        raise popart_exception(
            f"virtualGraphSplitRatios needs one positive share for each of a replica's {ipus} IPUs, but is "
            f"{list(ratios)}."
        )
    allowed = _cuts_between_weights(ops)
    if len(allowed) < ipus - 1:
        raise popart_exception(
            f"[AutoVirtualGraph] Couldn't find enough splits for {ipus} IPUs: the model can be cut in only "
            f"{len(allowed)} places. Use fewer IPUs for each replica, or place the ops with builder.virtualGraph."
        )
    # Side inputs, such as an attention mask that every layer reads, do not make the model wider.
    trunk = downstream(
        graph, (x for node in graph.nodes for x in node.inputs if x.data is not None and x.type.size > 1)
    )
    on_trunk = [not trunk.isdisjoint(nodes[-1].outputs) for nodes in ops]
    widths = [sum(on_trunk[index] for index in live) for live in crossing(ops)]
    narrow = [cut for cut in allowed if widths[cut] <= 1]
    candidates = narrow if len(narrow) >= ipus - 1 else allowed

    before = np.cumsum(costs(ops, settings))
    shares = np.cumsum(ratios or [1] * ipus)
    cuts = []
    for later, share in zip(range(ipus - 2, -1, -1), shares / shares[-1]):
        chosen = int(np.argmin(np.abs(before[candidates[: len(candidates) - later]] - share * before[-1])))
        cuts.append(candidates[chosen])
        candidates = candidates[chosen + 1 :]
    return np.searchsorted(cuts, np.arange(len(ops)))


def _cuts_between_weights(ops: Ops) -> list[int]:
    """The cuts that leave all readers of each weight on one side."""
    last = {x: index for index, nodes in enumerate(ops) for node in nodes for x in node.inputs if x.variable}
    reach = [max((last.get(x, 0) for node in nodes for x in node.inputs), default=0) for nodes in ops]
    return [cut for cut, end in enumerate(np.maximum.accumulate(reach)[:-1]) if end <= cut]
