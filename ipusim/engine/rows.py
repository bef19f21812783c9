"""The engine's values: distinct rows, and which replica has which."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from sys import getrefcount
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np

from ipusim.formats import widened
from ipusim.types import Shape

Selector = slice | np.ndarray


class Sharing:
    """A map from the replicas of a team to rows, which are numbered in order of first use.

    Equal maps are normally one object, so the hot paths compare them by identity.
    """

    _known: ClassVar[WeakValueDictionary[bytes, Sharing]] = WeakValueDictionary()

    def __init__(self, row_of: np.ndarray, first: np.ndarray) -> None:
        self.row_of = row_of
        self.first = first
        """For each row, the first replica that has it."""
        self.count = len(first)
        self.replicas = len(row_of)

    @staticmethod
    def of(labels: np.ndarray) -> Sharing:
        """Replicas with equal labels, which are numbers or rows of numbers, share a row."""
        axis = 0 if labels.ndim > 1 else None  # With an axis, NumPy takes ten times as long.
        _, first, inverse = np.unique(labels, axis=axis, return_index=True, return_inverse=True)
        row_of = np.argsort(np.argsort(first))[inverse.reshape(-1)]
        return Sharing._known.setdefault(row_of.tobytes(), Sharing(row_of, np.sort(first)))

    @staticmethod
    @lru_cache(maxsize=1024)
    def same(replicas: int) -> Sharing:
        return Sharing.of(np.zeros(replicas, np.intp))

    @staticmethod
    @lru_cache(maxsize=1024)
    def distinct(replicas: int) -> Sharing:
        return Sharing.of(np.arange(replicas))

    def join(self, other: Sharing) -> Sharing:
        """The sharing of a result that depends on both."""
        if other is self or other.count == 1 or self.count == self.replicas:
            return self
        return other if self.count == 1 or other.count == other.replicas else _join(self, other)

    def restrict(self, positions: np.ndarray) -> tuple[Sharing, Selector]:
        """Return the sharing among some of the replicas, and which rows they use."""
        if self.count == 1:
            return Sharing.same(len(positions)), slice(None)
        return _restrict(self, positions.tobytes())


@lru_cache(maxsize=1024)
def _join(a: Sharing, b: Sharing) -> Sharing:
    return Sharing.of(a.row_of * b.count + b.row_of)


@lru_cache(maxsize=16384)
def _restrict(sharing: Sharing, position_bytes: bytes) -> tuple[Sharing, Selector]:
    rows = sharing.row_of[np.frombuffer(position_bytes, np.intp)]
    part = Sharing.distinct(len(rows)) if sharing.count == sharing.replicas else Sharing.of(rows)
    return part, selector(rows[part.first])


def selector(indices: np.ndarray) -> Selector:
    """A slice where one will do, since slicing copies nothing."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (np.diff(indices) == 1).all() else indices


class Rows:
    """Replica i of a team holds `data[sharing.row_of[i]]`. `data` is C-contiguous, in the carrier dtype."""

    __slots__ = ("data", "sharing")

    def __init__(self, data: np.ndarray, sharing: Sharing) -> None:
        self.data = data
        self.sharing = sharing

    @staticmethod
    def of(data: np.ndarray, replicas: int) -> Rows:
        """From one row for everyone, or one row each."""
        return Rows(data, Sharing.same(replicas) if len(data) == 1 else Sharing.distinct(replicas))

    @staticmethod
    def labelled(data: np.ndarray, labels: np.ndarray) -> Rows:
        """Replica i holds `data[labels[i]]`. Rows that nobody holds are dropped."""
        sharing = Sharing.of(labels)
        return Rows(np.ascontiguousarray(data[selector(labels[sharing.first])]), sharing)

    @staticmethod
    def merged(parts: Sequence[tuple[np.ndarray, Rows]], replicas: int) -> Rows:
        """Join the values of sub-teams, each given with its positions. A later part replaces an earlier one."""
        labels, offset = np.empty(replicas, np.intp), 0
        for positions, part in parts:
            labels[positions] = offset + part.sharing.row_of
            offset += len(part.data)
        return Rows.labelled(np.concatenate([part.data for _, part in parts]), labels)

    @property
    def stored(self) -> np.ndarray:
        """The rows as they are held, which may be in their own narrow dtype."""
        return self.data

    @property
    def memory(self) -> np.ndarray:
        """The array that the value is kept in, without computing or collecting it. A formula has an empty one."""
        return self.stored

    def stored_rows(self, rows: Selector) -> np.ndarray:
        return self.stored[rows]

    def like(self, stored: np.ndarray, sharing: Sharing) -> Rows:
        """Return other rows that are held in the same dtype."""
        return Rows(stored, sharing)

    def reshaped(self, shape: Shape) -> Rows:
        return self.like(self.stored.reshape(self.sharing.count, *shape), self.sharing)

    def aligned(self, finer: Sharing) -> np.ndarray:
        """The data with one row, or with the rows of a sharing that refines this one."""
        if self.sharing.count in (1, finer.count):
            return self.data
        return self.data[self.sharing.row_of[finer.first]]

    def per_replica(self) -> np.ndarray:
        """One row per replica. The result may be a read-only view."""
        replicas = self.sharing.replicas
        return np.broadcast_to(self.aligned(Sharing.distinct(replicas)), (replicas, *self.data.shape[1:]))

    def restrict(self, positions: np.ndarray) -> Rows:
        sharing, rows = self.sharing.restrict(positions)
        return self.like(self.stored[rows], sharing)


class Packed(Rows):
    """Rows that rest in a 16-bit or 8-bit dtype. Each read of `data` widens them anew, so no wide copy lingers."""

    __slots__ = ("_stored",)

    def __init__(self, stored: np.ndarray, sharing: Sharing) -> None:
        self._stored = stored
        self.sharing = sharing

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        return widened(self._stored)

    @property
    def stored(self) -> np.ndarray:
        return self._stored

    def like(self, stored: np.ndarray, sharing: Sharing) -> Rows:
        return Packed(stored, sharing)


def is_exclusive(values: list[Rows], index: int) -> bool:
    """Tell whether only `values[index]` can reach its memory, so that nobody would notice a write to it.

    Reference counts see every alias, including the views that kernels return.
    """
    if type(values[index]) is not Rows or not values[index].data.flags.writeable:
        return False
    if values[index].data.base is None:
        return _holders(values, index)[:2] == _SOLE_HOLDERS[:2]
    is_plain_view = type(values[index].data.base) is np.ndarray and values[index].data.base.base is None  # type: ignore[union-attr]
    return is_plain_view and _holders(values, index) == _SOLE_HOLDERS


def _holders(values: list[Rows], index: int) -> tuple[int, ...]:
    return getrefcount(values[index]), getrefcount(values[index].data), getrefcount(values[index].data.base)


def _count_sole_holders() -> tuple[int, ...]:
    """Find the counts of a value that has one holder. If this Python's counts miss a second one, match nothing."""
    values = [Rows(np.zeros(2)[:1], Sharing.same(1))]
    alone = _holders(values, 0)
    others = [values[0], values[0].data, values[0].data.base]
    shared = _holders(values, 0)
    return alone if len(others) == sum(b > a for a, b in zip(alone, shared)) else (-1, -1, -1)


_SOLE_HOLDERS = _count_sole_holders()
