"""Partitions of the replicas into equal groups."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np

from poprep_collectives.errors import GroupingError
from poprep_collectives.layout import divisors


class Grouping:
    """Equal groups of replicas, numbered in order of first appearance. Groupings compare by assignment."""

    def __init__(self, assignment: Iterable[int]) -> None:
        self.assignment = tuple(map(int, assignment))
        self.group_of = np.array(self.assignment, dtype=np.intp)
        labels = list(dict.fromkeys(self.assignment))
        if not labels or labels != list(range(len(labels))):
            raise GroupingError(
                f"Groups must be numbered from 0 in order of first appearance, but they appear as {labels}."
            )
        sizes = np.bincount(self.group_of)
        if (sizes != sizes[0]).any():
            raise GroupingError(f"Every group must have the same size, but the sizes are {sizes.tolist()}.")
        self.replicas = len(self.assignment)
        self.count = len(labels)
        self.size = self.replicas // self.count
        self._hash = hash(self.assignment)

    @staticmethod
    @lru_cache(maxsize=256)
    def strided(replicas: int, stride: int = 1, size: int | None = None) -> Grouping:
        """Groups of `size` replicas that lie `stride` apart. By default they are as large as the stride allows."""
        if size is None and stride > 0:
            size = replicas // stride
        if size is None or min(replicas, stride, size) < 1:
            raise GroupingError(
                f"The number of replicas ({replicas}), the stride ({stride}) and the group size ({size}) must all "
                "be positive, and the stride at most the number of replicas."
            )
        if size == 1:
            stride = 1
        if replicas % (stride * size):
            raise GroupingError(
                f"The number of replicas ({replicas}) must be divisible by stride x group size "
                f"({stride} x {size} = {stride * size}). Choose a product among {divisors(replicas)}."
            )
        return Grouping(_strided_assignment(replicas, stride, size).tolist())

    @cached_property
    def members(self) -> np.ndarray:
        """The replicas of each group in ascending order, one group to a row."""
        return np.argsort(self.group_of, kind="stable").reshape(self.count, self.size)

    @cached_property
    def index_of(self) -> np.ndarray:
        """Each replica's position within its group."""
        index = np.empty(self.replicas, dtype=np.intp)
        index[self.members] = np.arange(self.size)
        return index

    @cached_property
    def stride(self) -> int | None:
        """The distance between neighbours in a group, or None if no stride and size describe this grouping."""
        stride = int(self.members[0, 1]) if self.size > 1 else 1
        regular = np.array_equal(self.group_of, _strided_assignment(self.replicas, stride, self.size))
        return stride if regular else None

    def transpose(self) -> Grouping:
        """Group the replicas that have the same position within their groups."""
        return Grouping(self.index_of.tolist())

    def split(self, size: int) -> Grouping:
        """Cut each group into runs of `size` consecutive members."""
        if size < 1 or self.size % size:
            raise GroupingError(f"Groups of {self.size} cannot be cut into runs of {size}: use {divisors(self.size)}.")
        numbers: dict[tuple[int, int], int] = {}
        runs = zip(self.assignment, (self.index_of // size).tolist())
        return Grouping([numbers.setdefault(run, len(numbers)) for run in runs])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Grouping) and self.assignment == other.assignment)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if self.stride is None:
            return f"Grouping({list(self.assignment)})"
        return f"Grouping.strided(replicas={self.replicas}, stride={self.stride}, size={self.size})"


def _strided_assignment(replicas: int, stride: int, size: int) -> np.ndarray:
    replica = np.arange(replicas)
    return stride * (replica // (stride * size)) + replica % stride
