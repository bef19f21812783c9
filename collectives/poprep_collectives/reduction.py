"""This rank's share of a reduction, folded as the replicas' data arrives."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from poprep_collectives.grouping import Grouping
from poprep_collectives.operators import Operator
from poprep_collectives.tree import PartialTree, Subtree, full_subtrees, tree_reduce

_PIECE_ELEMENTS = 1 << 18
_LEAST_COLUMNS = 1024


class Reduction:
    """One `PartialTree` of flat arrays per group. It holds about log2(members) arrays each, never all members."""

    def __init__(self, grouping: Grouping, operator: Operator, dtype: np.dtype) -> None:
        self.grouping = grouping
        self.operator = operator
        self.dtype = dtype
        self.trees: dict[int, PartialTree] = {}

    def add(self, replicas: np.ndarray, rows: np.ndarray, row_of: np.ndarray, scratch: bool = False) -> None:
        """Fold in `replicas`, ascending, where replica i has the data `rows[row_of[i]]`.

        `scratch` allows `rows` to be overwritten.
        """
        rows = rows.reshape(len(rows), rows[0].size)
        distinct = len(rows) == len(replicas)
        for group, node, wanted in _rows_of_subtrees(self.grouping, _as_bytes(replicas), _as_bytes(row_of)):
            level = node[0]
            if isinstance(wanted, int):
                value = self.operator.prepare(rows[wanted])
                for done in range(level):  # Equal members: each level combines two equal halves.
                    value = self.operator.combine(value, value, out=value if done else None)
            else:
                value = self._reduce(rows, wanted, 1 << level)
            self.tree(group).add(node, value, scratch=level > 0 or (scratch and distinct))

    def merge(self, other: Reduction) -> None:
        """Take over what another thread has folded."""
        for group, tree in other.trees.items():
            while tree.nodes:
                node, (value, scratch) = tree.nodes.popitem()
                self.tree(group).add(node, value, scratch)

    def _reduce(self, rows: np.ndarray, wanted: slice | np.ndarray, count: int) -> np.ndarray:
        """Reduce `count` rows, a few columns at a time, since the tree's lower levels are as large as the rows."""
        prepare, combine = self.operator.prepare, self.operator.combine
        step = max(_LEAST_COLUMNS, _PIECE_ELEMENTS // count)
        first = tree_reduce(prepare(rows[wanted, :step]), combine)
        if step >= rows.shape[1]:
            return first
        total = np.empty(rows.shape[1], first.dtype)
        total[:step] = first
        for start in range(step, len(total), step):
            total[start : start + step] = tree_reduce(prepare(rows[wanted, start : start + step]), combine)
        return total

    def tree(self, group: int) -> PartialTree:
        """Return the tree of `group`, which starts empty."""
        if group not in self.trees:
            self.trees[group] = PartialTree(self.grouping.size, self.operator.combine)
        return self.trees[group]


def subtrees_of(grouping: Grouping, replicas: np.ndarray) -> list[tuple[int, Subtree, np.ndarray]]:
    """List the full subtrees that some replicas form: group, node, and the positions of its members in `replicas`."""
    return _subtrees(grouping, _as_bytes(replicas))


def _as_bytes(indices: np.ndarray) -> bytes:
    return indices.astype(np.intp, copy=False).tobytes()


@lru_cache(maxsize=8192)
def _rows_of_subtrees(
    grouping: Grouping, replica_bytes: bytes, row_bytes: bytes
) -> list[tuple[int, Subtree, int | slice | np.ndarray]]:
    """The subtrees with their members' rows: one number if they are equal, and a slice if they are adjacent."""

    def compact(rows: np.ndarray) -> int | slice | np.ndarray:
        steps = np.diff(rows)
        return int(rows[0]) if not steps.any() else slice(rows[0], rows[-1] + 1) if (steps == 1).all() else rows

    row_of = np.frombuffer(row_bytes, np.intp)
    return [(group, node, compact(row_of[positions])) for group, node, positions in _subtrees(grouping, replica_bytes)]


@lru_cache(maxsize=8192)
def _subtrees(grouping: Grouping, replica_bytes: bytes) -> list[tuple[int, Subtree, np.ndarray]]:
    replicas = np.frombuffer(replica_bytes, np.intp)
    groups, indices = grouping.group_of[replicas], grouping.index_of[replicas]
    order = np.argsort(groups, kind="stable")
    breaks = np.flatnonzero((np.diff(groups[order]) != 0) | (np.diff(indices[order]) != 1)) + 1
    found = []
    for run in np.split(order, breaks):
        first = int(indices[run[0]])
        for level, index in full_subtrees(first, first + len(run)):
            start = (index << level) - first
            found.append((int(groups[run[0]]), (level, index), run[start : start + (1 << level)]))
    return found
