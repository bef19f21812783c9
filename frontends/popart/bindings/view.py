"""Parts of tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Region:
    """The elements from `lower` up to `upper` on each axis."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    empty: bool = False
    """A scalar has no bounds, so this says whether its region is empty."""

    @classmethod
    def getFull(cls, shape: Iterable[int]) -> Region:
        upper = tuple(shape)
        return cls((0,) * len(upper), upper)

    @classmethod
    def getEmpty(cls, rank: int) -> Region:
        return cls((0,) * rank, (0,) * rank, empty=True)

    def isEmpty(self) -> bool:
        return self.empty or any(low >= high for low, high in zip(self.lower, self.upper))
