"""Collectives whose groups may span ranks.

Each returns an `Exchange`, for `run_together`. `replicas` are the ascending replicas of this rank that take part; they
include this rank's whole share of each of their groups. Messages go only to a group's ranks, in order of group number.

A reduction gives each of a group's ranks a span of the elements. The rank receives the others' subtree sums for that
span, a few MB at a time, and finishes the tree. The tree treats each element alone, so the pieces change no bit.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from poprep_collectives import rounds
from poprep_collectives.grouping import Grouping
from poprep_collectives.layout import Layout
from poprep_collectives.reduction import Reduction
from poprep_collectives.rounds import Exchange as Exchange
from poprep_collectives.rounds import Rounds, empty_round, merged
from poprep_collectives.rounds import run_together as run_together
from poprep_collectives.shards import shard_length
from poprep_collectives.tree import PartialTree, Subtree, largest_subtrees

# Below this, latency costs more than bytes: every rank gets all partial sums in one round.
_SINGLE_ROUND_BYTES = 1 << 16

_holders = lru_cache(maxsize=8192)(Layout.holders)


def groups_of(grouping: Grouping, replicas: np.ndarray) -> list[int]:
    """The groups of `replicas` in order of first appearance: the rows that `all_reduce` and `all_gather` return."""
    return list(dict.fromkeys(grouping.group_of[replicas].tolist()))


def all_reduce(reduction: Reduction, replicas: np.ndarray, elements: int, layout: Layout) -> Exchange:
    """Give one flat reduced row per group. This uses up `reduction`."""
    groups, size = groups_of(reduction.grouping, replicas), _temporary_bytes(reduction, elements, layout)

    def one_group() -> Rounds[np.ndarray]:
        return (yield from _all_reduce_group(reduction, groups[0], elements, layout))[None]

    def several_groups() -> Rounds[np.ndarray]:
        result = np.empty((len(groups), elements), reduction.dtype)
        rows = sorted(zip(groups, result), key=lambda pair: pair[0])
        yield from _each([_all_reduce_group(reduction, group, elements, layout, row) for group, row in rows], size)
        return result

    return Exchange(one_group() if len(groups) == 1 else several_groups(), size)


def reduce_scatter(reduction: Reduction, replicas: np.ndarray, elements: int, layout: Layout) -> Exchange:
    """Give one shard per replica. This uses up `reduction`."""
    groups, size = sorted(reduction.trees), _temporary_bytes(reduction, elements, layout)

    def several_groups() -> Rounds[np.ndarray]:
        result = np.empty((len(replicas), shard_length(elements, reduction.grouping.size)), reduction.dtype)
        group_of = reduction.grouping.group_of[replicas]

        def fill(group: int) -> Rounds[np.ndarray]:
            result[group_of == group] = yield from _scatter_group(reduction, group, elements, layout)
            return result

        yield from _each([fill(group) for group in groups], size)
        return result

    return Exchange(
        _scatter_group(reduction, groups[0], elements, layout) if len(groups) == 1 else several_groups(), size
    )


def all_gather(
    rows: np.ndarray, row_of: np.ndarray, grouping: Grouping, replicas: np.ndarray, layout: Layout
) -> Exchange:
    """Give (groups, group size, ...), where replica i has the data `rows[row_of[i]]`. It needs no other memory."""

    def gather() -> Rounds[np.ndarray]:
        groups = groups_of(grouping, replicas)
        result = np.empty((len(groups), grouping.size, *rows.shape[1:]), rows.dtype)
        sends, receives = empty_round()
        for group, gathered in sorted(zip(groups, result), key=lambda pair: pair[0]):
            holders = _holders(layout, grouping, group)
            parts = {rank: gathered[members.start : members.stop] for rank, members in holders.items()}
            own = parts.pop(layout.rank)
            positions = np.searchsorted(replicas, grouping.members[group, holders[layout.rank]])
            np.take(rows, row_of[positions], axis=0, out=own, mode="clip")  # "clip" spares NumPy a buffered copy.
            for rank, part in parts.items():
                sends[rank].append(own)
                receives[rank].append(part)
        if sends:
            yield sends, receives
        return result

    return Exchange(gather(), 0)


def _temporary_bytes(reduction: Reduction, elements: int, layout: Layout) -> int:
    grouping = reduction.grouping
    if layout.keeps_local(grouping):
        return 0
    return elements * reduction.dtype.itemsize * min(grouping.count, layout.per_rank)


def _each(parts: list[Rounds[np.ndarray]], temporary_bytes: int) -> Rounds[None]:
    """Run the groups' parts side by side if they are small, and otherwise in turn."""
    if temporary_bytes <= rounds.ROUND_BYTES:
        yield from merged(parts)
    else:
        for part in parts:
            yield from part


def _all_reduce_group(
    reduction: Reduction, group: int, elements: int, layout: Layout, out: np.ndarray | None = None
) -> Rounds[np.ndarray]:
    ranks = _holders(layout, reduction.grouping, group)
    if out is None:
        if len(ranks) == 1:
            return _finished(reduction, reduction.trees.pop(group))
        # A partial sum has been sent by the time that the total takes its place.
        values = reduction.trees[group].nodes.values()
        spare = [value for value, scratch in values if scratch and value.dtype == reduction.dtype]
        out = spare[0] if spare else np.empty(elements, reduction.dtype)
    whole = range(elements)
    if elements * reduction.dtype.itemsize <= _SINGLE_ROUND_BYTES or len(ranks) == 1:
        yield from _finish_span(reduction, group, dict.fromkeys(ranks, whole), layout, out)
        return out
    length = shard_length(elements, len(ranks))
    spans = {rank: whole[i * length : (i + 1) * length] for i, rank in enumerate(ranks)}
    parts = {rank: out[span.start : span.stop] for rank, span in spans.items()}
    own = parts.pop(layout.rank)
    yield from _finish_span(reduction, group, spans, layout, own)
    yield {rank: [own] for rank in parts}, {rank: [part] for rank, part in parts.items()}
    return out


def _scatter_group(reduction: Reduction, group: int, elements: int, layout: Layout) -> Rounds[np.ndarray]:
    holders, length = _holders(layout, reduction.grouping, group), shard_length(elements, reduction.grouping.size)
    count = len(holders[layout.rank])
    if len(holders) == 1 and count * length == elements:
        return _finished(reduction, reduction.trees.pop(group)).reshape(count, length)
    spans = {rank: range(elements)[held.start * length : held.stop * length] for rank, held in holders.items()}
    shards, filled = np.empty(count * length, reduction.dtype), len(spans[layout.rank])
    shards[filled:] = 0
    yield from _finish_span(reduction, group, spans, layout, shards[:filled])
    return shards.reshape(count, length)


def _finish_span(
    reduction: Reduction, group: int, spans: dict[int, range], layout: Layout, out: np.ndarray
) -> Rounds[None]:
    """Send each rank its span of our subtree sums, and write the totals of our own span to `out`."""
    own = sorted(reduction.trees.pop(group).nodes.items())
    awaited, dtype = _awaited_subtrees(layout, reduction.grouping, group), own[0][1][0].dtype
    # All of the group's ranks work out the same number of rounds.
    step = max(1, rounds.ROUND_BYTES // (dtype.itemsize * (len(own) + len(awaited))))
    for start in range(0, max(map(len, spans.values())), step):
        cuts = {rank: span[start : start + step] for rank, span in spans.items()}
        pieces = {rank: [value[cut.start : cut.stop] for _, (value, _) in own] for rank, cut in cuts.items()}
        tree, target = PartialTree(reduction.grouping.size, reduction.operator.combine), out[start : start + step]
        kept = pieces.pop(layout.rank)
        receives = empty_round()[1]
        arrivals = np.empty((len(awaited), len(target)), dtype)
        for (rank, _), arrival in zip(awaited, arrivals):
            receives[rank].append(arrival)
        if awaited:
            yield pieces, receives
        for (node, (_, scratch)), piece in zip(own, kept):
            tree.add(node, piece, scratch)
        for (_, node), arrival in zip(awaited, arrivals):
            tree.add(node, arrival, scratch=True)
        target[...] = _finished(reduction, tree)


def _finished(reduction: Reduction, tree: PartialTree) -> np.ndarray:
    return reduction.operator.finish(tree.root(), reduction.grouping.size, reduction.dtype)


@lru_cache(maxsize=8192)
def _awaited_subtrees(layout: Layout, grouping: Grouping, group: int) -> list[tuple[int, Subtree]]:
    """The subtree sums that each of the group's other ranks holds."""
    others = ((rank, members) for rank, members in _holders(layout, grouping, group).items() if rank != layout.rank)
    return [(rank, node) for rank, members in others for node in largest_subtrees(members, grouping.size)]
