"""Telling a kernel where its operands' elements lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.types import Shape


class Axis(NamedTuple):
    length: int
    strides: Shape
    """In floats, for each operand. 0 where it is broadcast."""

    def parts(self, count: int, unit: int = 1) -> Iterator[tuple[int, Axis]]:
        """Cut into at most `count` parts, at multiples of `unit`, and give each with its first index."""
        step = -(-self.length // (unit * count)) * unit
        return ((first, Axis(min(step, self.length - first), self.strides)) for first in range(0, self.length, step))


def steps_of(shape: Shape, strides: Shape) -> Shape:
    """The strides of a float32 array as an `Axis` holds them, from those in bytes."""
    return tuple(stride // 4 if length > 1 else 0 for length, stride in zip(shape, strides))


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    result: list[Axis] = []
    for length, strides in (axis for axis in axes if axis.length != 1):
        if result and result[-1].strides == tuple(stride * length for stride in strides):
            length *= result.pop().length
        result.append(Axis(length, strides))
    return result


def offsets(axes: Sequence[Axis], operands: int) -> np.ndarray:
    """For each index of the axes in C order, its offset in each operand."""
    table = np.zeros((1, operands), np.int64)
    for length, strides in axes:
        table = (table[:, None] + np.outer(np.arange(length), strides)).reshape(-1, operands)
    return table
