"""Sums whose rounding error grows with the logarithm of their length, over any axes.

NumPy adds pairwise only along the last axis. Over any other it adds line after line, and a million float32 values then
drift by 1%. Each array has a leading axis of rows, which is never summed and changes no bit.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.kernels import suits_lines
from ipusim.types import Shape

_RUN = 64
"""At most this many lines are added one after the other."""
_SQUARES_AT_ONCE = 1 << 12


def summed(x: np.ndarray, axes: Shape, keepdims: bool = False, dtype: np.dtype | None = None) -> np.ndarray:
    """As `np.sum`."""
    last = max([0, *(axis for axis in range(x.ndim) if axis not in axes and x.shape[axis] != 1)])
    leading = sorted(axis for axis in axes if axis < last)
    if x.dtype.kind != "f" or math.prod(x.shape[axis] for axis in leading) <= _RUN or not x.size:
        return x.sum(axes, dtype, keepdims=keepdims)
    if trailing := tuple(axis for axis in axes if axis > last):
        x = np.add.reduce(x, trailing, keepdims=True)
    for axis in leading:
        while (length := x.shape[axis]) > 1:
            lines, count = np.moveaxis(x, axis, 0), -(-length // _RUN)
            whole = length - length % count
            total = np.add.reduce(lines[:whole].reshape(-1, count, *lines.shape[1:]), 0)
            total[: length - whole] += lines[whole:]
            x = np.ascontiguousarray(np.moveaxis(total, 0, axis))
    return x if keepdims else x.squeeze(axes)


def sum_of_lines(x: np.ndarray) -> np.ndarray:
    """Sum float32 (rows, lines, length) over its lines, in compiled kernels alone."""
    rows, lines, length = x.shape
    count = -(-lines // _RUN)
    whole = lines - lines % count
    kernels.assign(total := np.empty((rows, count, length), x.dtype), 0)
    kernels.for_each_line(_add_to, [total.reshape(rows, 1, -1)], [x[:, :whole].reshape(rows, -1, count * length)])
    if whole < lines:
        kernels.for_each_line(_add_to, [total[:, : lines - whole]], [x[:, whole:]])
    return total if count == 1 else sum_of_lines(total)


def sum_of_squares(x: np.ndarray, axes: Shape) -> np.ndarray:
    """For the norm of a whole gradient, this needs no array of its squares."""
    size = x[0].size
    if len(axes) < x.ndim - 1 or not suits_lines(x.shape[1:], x.dtype, size):
        return summed(np.square(x), axes)
    flat, whole = x.reshape(len(x), size), size - size % _SQUARES_AT_ONCE
    lines = flat[:, :whole].reshape(len(x), -1, _SQUARES_AT_ONCE)
    kernels.for_each_line(_add_squares, [sums := np.empty((*lines.shape[:2], 1), x.dtype)], [lines])
    return sums[..., 0].sum(1) + np.square(flat[:, whole:]).sum(1)


def _add_to(total: Any, x: Any) -> None:
    total.store(total + x)


def _add_squares(total: Any, x: Any) -> None:
    total.store((x * x).sum())
