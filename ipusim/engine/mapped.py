"""Rows that stay in a memory-mapped file, even if a rank's are not adjacent there."""

from __future__ import annotations

import numpy as np

from ipusim.engine.rows import Packed, Rows, Selector, Sharing, selector
from ipusim.formats import widened
from ipusim.types import Shape, carrier


class Picked(Rows):
    """Some rows of a read-only `source`. Each read of `data` collects them anew, so no copy lingers."""

    __slots__ = ("indices", "source")

    def __init__(self, source: np.ndarray, indices: np.ndarray, sharing: Sharing) -> None:
        self.source = source
        self.indices = indices
        self.sharing = sharing

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        return widened(self.stored) if _is_narrow(self.source) else self.stored

    @property
    def stored(self) -> np.ndarray:
        return self.source[self.indices]

    @property
    def memory(self) -> np.ndarray:
        return self.source

    def stored_rows(self, rows: Selector) -> np.ndarray:
        return self.source[self.indices[rows]]

    def like(self, stored: np.ndarray, sharing: Sharing) -> Rows:
        return (Packed if _is_narrow(stored) else Rows)(stored, sharing)

    def reshaped(self, shape: Shape) -> Rows:
        return Picked(self.source.reshape(len(self.source), *shape), self.indices, self.sharing)

    def restrict(self, positions: np.ndarray) -> Rows:
        sharing, rows = self.sharing.restrict(positions)
        return mapped_rows(self.source, self.indices[rows], sharing)


def mapped_rows(source: np.ndarray, indices: np.ndarray, sharing: Sharing) -> Rows:
    """Return the rows `indices` of a read-only array, without copying them."""
    if isinstance(adjacent := selector(indices), slice):
        return (Packed if _is_narrow(source) else Rows)(source[adjacent], sharing)
    return Picked(source, indices, sharing)


def is_same_view(a: Rows, b: Rows) -> bool:
    """Tell whether every replica reads the same memory in both."""
    if a.sharing is not b.sharing or a.memory.__array_interface__ != b.memory.__array_interface__:
        return False
    return np.array_equal(getattr(a, "indices", ()), getattr(b, "indices", ()))


def _is_narrow(array: np.ndarray) -> bool:
    return carrier(array.dtype) != array.dtype
