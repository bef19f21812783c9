"""Collectives whose groups may span ranks.

Each is a generator that yields rounds of messages and returns its result, so that `run_together` can put many
collectives through one exchange. `replicas` are the ascending replicas of this rank that take part; they include
this rank's whole share of each of their groups. Messages go only to a group's ranks, in order of group number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from functools import lru_cache

import numpy as np

from poprep_collectives.grouping import Grouping
from poprep_collectives.layout import Layout
from poprep_collectives.reduction import Reduction
from poprep_collectives.shards import shard_length
from poprep_collectives.transport import Messages, Transport
from poprep_collectives.tree import PartialTree, Subtree, largest_subtrees

Round = tuple[Messages, Messages]
Exchange = Generator[Round, None, np.ndarray]

# Below this, latency costs more than bytes: every rank gets all partial sums in one round.
_SINGLE_ROUND_BYTES = 1 << 16

_holders = lru_cache(maxsize=8192)(Layout.holders)
_largest_subtrees = lru_cache(maxsize=8192)(largest_subtrees)


def run_together(exchanges: Sequence[Exchange], transport: Transport, label: str) -> list[np.ndarray]:
    """Drive independent collectives to their ends, merging their rounds."""
    results: dict[int, np.ndarray] = {}
    while len(results) < len(exchanges):
        sends, receives = _empty_round()
        for number, exchange in enumerate(exchanges):
            if number in results:
                continue
            try:
                for merged, messages in zip((sends, receives), next(exchange)):
                    for peer, arrays in messages.items():
                        merged[peer] += arrays
            except StopIteration as stop:
                results[number] = stop.value
        if sends or receives:
            transport.exchange(sends, receives, label)
    return [results[number] for number in range(len(exchanges))]


def groups_of(grouping: Grouping, replicas: np.ndarray) -> list[int]:
    """The groups of `replicas` in order of first appearance: the rows that `all_reduce` and `all_gather` return."""
    return list(dict.fromkeys(grouping.group_of[replicas].tolist()))


def all_reduce(reduction: Reduction, replicas: np.ndarray, elements: int, layout: Layout) -> Exchange:
    """Return one flat reduced row per group."""
    grouping, groups = reduction.grouping, groups_of(reduction.grouping, replicas)
    single_round = elements * reduction.dtype.itemsize <= _SINGLE_ROUND_BYTES
    spans = {}
    for group in sorted(groups):
        ranks = _holders(layout, grouping, group)
        length = shard_length(elements, len(ranks))
        spans[group] = {
            rank: slice(None) if single_round else slice(i * length, (i + 1) * length) for i, rank in enumerate(ranks)
        }
    totals = yield from _finish_spans(reduction, spans, layout)
    if single_round or all(len(ranks) == 1 for ranks in spans.values()):
        return totals[groups[0]][None] if len(groups) == 1 else np.stack([totals[group] for group in groups])

    result = np.empty((len(groups), elements), reduction.dtype)
    sends, receives = _empty_round()
    for group, row in sorted(zip(groups, result), key=lambda pair: pair[0]):
        for rank, span in spans[group].items():
            if rank == layout.rank:
                row[span] = totals[group]
            else:
                sends[rank].append(totals[group])
                receives[rank].append(row[span])
    yield sends, receives
    return result


def reduce_scatter(reduction: Reduction, replicas: np.ndarray, elements: int, layout: Layout) -> Exchange:
    """Return one shard per replica."""
    grouping = reduction.grouping
    length = shard_length(elements, grouping.size)
    spans = {
        group: {
            rank: slice(members.start * length, members.stop * length)
            for rank, members in _holders(layout, grouping, group).items()
        }
        for group in sorted(reduction.trees)
    }
    totals = yield from _finish_spans(reduction, spans, layout)
    parts = []
    for group, total in totals.items():
        count = len(_holders(layout, grouping, group)[layout.rank])
        if padding := count * length - len(total):
            total = np.concatenate([total, np.zeros(padding, total.dtype)])
        parts.append(total.reshape(count, length))
    if len(parts) == 1:
        return parts[0]
    result = np.empty((len(replicas), length), reduction.dtype)
    result[np.argsort(grouping.group_of[replicas], kind="stable")] = np.concatenate(parts)
    return result


def all_gather(
    rows: np.ndarray, row_of: np.ndarray, grouping: Grouping, replicas: np.ndarray, layout: Layout
) -> Exchange:
    """Return (groups, group size, ...), where replica i has the data `rows[row_of[i]]`."""
    groups = groups_of(grouping, replicas)
    result = np.empty((len(groups), grouping.size, *rows.shape[1:]), rows.dtype)
    sends, receives = _empty_round()
    for group, gathered in sorted(zip(groups, result), key=lambda pair: pair[0]):
        holders = _holders(layout, grouping, group)
        parts = {rank: gathered[members.start : members.stop] for rank, members in holders.items()}
        own = parts.pop(layout.rank)
        positions = np.searchsorted(replicas, grouping.members[group, holders[layout.rank]])
        np.take(rows, row_of[positions], axis=0, out=own, mode="clip")  # "clip" spares NumPy a buffered copy.
        for rank, part in parts.items():
            sends[rank].append(own)
            receives[rank].append(part)
    yield sends, receives
    return result


def _finish_spans(
    reduction: Reduction, spans: dict[int, dict[int, slice]], layout: Layout
) -> Generator[Round, None, dict[int, np.ndarray]]:
    """Send each rank its span of our subtree sums, and finish each group's tree on our own span."""
    grouping, operator = reduction.grouping, reduction.operator
    sends, receives = _empty_round()
    arrivals: dict[int, list[tuple[Subtree, np.ndarray, bool]]] = defaultdict(list)
    for group, span_of in spans.items():
        own = sorted(reduction.trees[group].nodes.items())
        template = own[0][1][0][span_of[layout.rank]]
        for rank, members in _holders(layout, grouping, group).items():
            if rank == layout.rank:
                arrivals[group] += [(node, value[span_of[rank]], scratch) for node, (value, scratch) in own]
                continue
            sends[rank] += [value[span_of[rank]] for _, (value, _) in own]
            for node in _largest_subtrees(members, grouping.size):
                receives[rank].append(np.empty_like(template))
                arrivals[group].append((node, receives[rank][-1], True))
    yield sends, receives
    totals = {}
    for group, nodes in arrivals.items():
        tree = PartialTree(grouping.size, operator.combine)
        for node, value, scratch in nodes:
            tree.add(node, value, scratch)
        totals[group] = operator.finish(tree.root(), grouping.size, reduction.dtype)
    reduction.trees.clear()
    return totals


def _empty_round() -> Round:
    return defaultdict(list), defaultdict(list)
