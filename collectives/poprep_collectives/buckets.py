"""Small all-reduces, joined end to end into one.

Each all-reduce costs a message and some Python for every peer, whatever its size. The tree treats each element alone,
so joining changes no bit.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from poprep_collectives.layout import Layout
from poprep_collectives.reduction import Reduction

_LARGEST_PART_BYTES = 1 << 18  # Above this, copying a tensor costs more than its messages.
_BUCKET_BYTES = 1 << 22  # Bounds the memory that joining takes.

Key = TypeVar("Key", bound=Hashable)


class Part(NamedTuple):
    """A reduction that holds all of this rank's members."""

    reduction: Reduction
    elements: int


class Bucket(Generic[Key]):
    """Reductions of one grouping, operator and type. Nothing but `reduction` holds their data afterwards."""

    def __init__(self, parts: Mapping[Key, Part]) -> None:
        self._keys = list(parts)
        self._stops = list(accumulate(part.elements for part in parts.values()))
        self.reduction = _joined([part.reduction for part in parts.values()])
        self.elements = self._stops[-1]

    def split(self, rows: np.ndarray) -> dict[Key, np.ndarray]:
        """Each part's columns of the result. They are copies, so that one does not keep the others alive."""
        if len(self._keys) == 1:
            return {self._keys[0]: rows}
        return {key: part.copy() for key, part in zip(self._keys, np.split(rows, self._stops[:-1], axis=1))}


def bucketed(parts: Mapping[Key, Part], layout: Layout) -> list[Bucket[Key]]:
    """Put each part in a bucket. The choice rests on types and sizes alone, so every rank makes the same one."""
    buckets: list[dict[Key, Part]] = []
    filling: dict[Hashable, tuple[dict[Key, Part], int]] = {}
    for key, part in parts.items():
        reduction, size = part.reduction, part.elements * part.reduction.dtype.itemsize
        if size > _LARGEST_PART_BYTES or layout.keeps_local(reduction.grouping):
            buckets.append({key: part})
            continue
        kind = reduction.grouping, reduction.operator, reduction.dtype
        if kind not in filling or filling[kind][1] + size > _BUCKET_BYTES:
            filling[kind] = {}, 0
            buckets.append(filling[kind][0])
        bucket, filled = filling[kind]
        bucket[key] = part
        filling[kind] = bucket, filled + size
    return [Bucket(bucket) for bucket in buckets]


def _joined(reductions: Sequence[Reduction]) -> Reduction:
    first = reductions[0]
    if len(reductions) == 1:
        return first
    joined = Reduction(first.grouping, first.operator, first.dtype)
    for group, tree in first.trees.items():
        for node in list(tree.nodes):
            values = [reduction.trees[group].nodes.pop(node)[0] for reduction in reductions]
            joined.tree(group).add(node, np.concatenate(values), scratch=True)
    return joined
