"""Values that are still formulas of terms, and their sums over replicas.

With a small micro-batch, a weight's gradient is far larger than the factors or rows that it is made of. Kept as those,
through casts, scales and accumulation, it is only ever computed a tile at a time, inside its sum over replicas.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim import kernels
from ipusim.engine.rows import Rows, Selector, Sharing
from ipusim.kernels.terms import Dense, Matrices, parts_of
from ipusim.types import FLOAT32, Shape
from poprep_collectives.reduction import Reduction, subtrees_of
from poprep_collectives.tree import PartialTree, Subtree

_DEEPEST_SUM = 2048  # With longer inner axes, all added up, a tile's factors would not stay in cache.


class Deferred(Rows):
    """Reading `data` computes the rows, with the bits that they would have had all along."""

    __slots__ = ("_data", "matrices", "shape")

    def __init__(self, matrices: Matrices, shape: Shape, sharing: Sharing) -> None:
        self.matrices, self.shape, self.sharing = matrices, shape, sharing
        self._data: np.ndarray | None = None

    @staticmethod
    def joined(parts: Sequence[tuple[np.ndarray, Rows]], sharing: Sharing) -> Deferred:
        """Join the values of blocks, each given with its positions, of which at least one is deferred."""
        like = next(part for _, part in parts if isinstance(part, Deferred))
        numbers, count = np.empty(sharing.replicas, np.intp), 0
        for positions, part in parts:
            numbers[positions] = count + part.sharing.row_of
            count += part.sharing.count
        matrices = Matrices.joined([matrices_of(part, like.matrices.shape) for _, part in parts])
        return Deferred(matrices.select(numbers[sharing.first]), like.shape, sharing)

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        if self._data is None:
            data = np.empty((self.sharing.count, *self.shape), FLOAT32)
            kernels.write_each(self.matrices, data.reshape(len(data), *self.matrices.shape))
            self._data = data
        return self._data

    @property
    def can_rest(self) -> bool:
        """Tell whether it may be kept between runs. It may not if it reads an array of the host, which is read-only."""
        terms = list(self.matrices.terms)
        for term in terms:
            terms += [part.term for part in parts_of(term)]
        return self._data is None and all(term.data.flags.writeable for term in terms if isinstance(term, Dense))

    @property
    def memory(self) -> np.ndarray:
        return np.empty(0)

    def stored_rows(self, rows: Selector) -> np.ndarray:
        matrices = self.matrices.select(rows)
        return Deferred(matrices, self.shape, Sharing.distinct(len(matrices.rows))).data

    def reshaped(self, shape: Shape) -> Rows:
        return Deferred(self.matrices, shape, self.sharing)

    def restrict(self, positions: np.ndarray) -> Rows:
        sharing, rows = self.sharing.restrict(positions)
        return Deferred(self.matrices.select(rows), self.shape, sharing)

    def add_to(self, reduction: Reduction, replicas: np.ndarray) -> None:
        """Fold the value into a sum. `replicas` are those that hold it."""
        for group, node, positions in subtrees_of(reduction.grouping, replicas):
            _add_node(reduction.tree(group), node, self.matrices.select(self.sharing.row_of[positions]))


def matrices_of(value: Rows, shape: tuple[int, int]) -> Matrices:
    """Return the rows of any value as matrices of `shape`. A formula for another shape has to be computed."""
    if isinstance(value, Deferred) and value.matrices.shape == shape:
        return value.matrices
    return Matrices.of(Dense(value.data.reshape(-1, *shape)), shape, value.sharing.count)


def _add_node(tree: PartialTree, node: Subtree, matrices: Matrices) -> None:
    (level, index), count = node, len(matrices.rows)
    if count > 1 and count * max(term.depth for term in matrices.terms) > _DEEPEST_SUM:
        _add_node(tree, (level - 1, 2 * index), matrices.select(slice(count // 2)))
        _add_node(tree, (level - 1, 2 * index + 1), matrices.select(slice(count // 2, None)))
        return
    if count == 1 or (total := kernels.sparse_sum(matrices)) is None:
        siblings = []  # Adding them tile by tile saves two passes over memory for each.
        while index & 1 and (level, index ^ 1) in tree.nodes:
            siblings.append(tree.nodes.pop((level, index ^ 1)))
            level, index = level + 1, index >> 1
        spare = [value for value, is_scratch in siblings if is_scratch and kernels.is_exact(matrices)]
        total = spare[0] if spare else np.empty(matrices.shape, FLOAT32)
        kernels.write_sum(matrices, [value for value, _ in siblings], total)
    tree.add((level, index), total.reshape(-1), scratch=True)
