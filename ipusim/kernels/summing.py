"""Sums whose rounding error grows with the logarithm of their length, over any axes.

NumPy adds pairwise only along the last axis. Over any other it adds line after line, and a million float32 values then
drift by 1%. Each array has a leading axis of rows, which is never summed and changes no bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.kernels import suits_lines
from ipusim.types import Shape

_RUN = 64
"""At most this many lines are added one after the other."""
_LONGEST_LINE = 1 << 12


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


def sum_of_lines(x: np.ndarray, *others: np.ndarray, formula: Callable[..., None] | None = None) -> np.ndarray:
    """Sum float32 (rows, lines, length) over its lines, in compiled kernels alone.

    A `formula` adds other terms to its first operand, given `x` and `others`, which have as many lines or one.
    """
    inputs, (lines, length) = (x, *others), x.shape[1:]
    count = -(-lines // _RUN)
    whole, shape = lines - lines % count, (count, length) if formula else (1, count * length)
    kernels.assign(total := np.empty((max(map(len, inputs)), count, length), x.dtype), 0)
    runs = [y[:, :whole].reshape(len(y), -1, *shape) if y.shape[1] == lines else y[:, None] for y in inputs]
    kernels.for_each_line(formula or _add_to, [total.reshape(len(total), 1, *shape)], runs)
    if whole < lines:
        rest = [y[:, whole:] if y.shape[1] == lines else y for y in inputs]
        kernels.for_each_line(formula or _add_to, [total[:, : lines - whole]], rest)
    return total if count == 1 else sum_of_lines(total)


def sum_along_lines(x: np.ndarray, length: int, is_mean: bool = False) -> np.ndarray:
    """Return the sum or the mean of each `length` neighbouring float32 elements, as (rows, lines, 1)."""
    lines = x.reshape(len(x), -1, length)
    kernels.for_each_line(_mean if is_mean else _sum, [totals := np.empty((*lines.shape[:2], 1), x.dtype)], [lines])
    return totals


def short_lines(shape: Shape, dtype: np.dtype, axes: Shape) -> int:
    """If these are the last axes of one replica's tensor and suit `sum_along_lines`, return their size, or else 0."""
    length = math.prod(shape[len(shape) - len(axes) :])
    is_last = axes == tuple(range(len(shape) - len(axes), len(shape)))
    return length * (is_last and length <= _LONGEST_LINE and suits_lines(shape, dtype, length))


def sum_of_squares(x: np.ndarray, axes: Shape) -> np.ndarray:
    """For the norm of a whole gradient, this needs no array of its squares."""
    size = x[0].size
    if len(axes) < x.ndim - 1 or not suits_lines(x.shape[1:], x.dtype, size):
        return summed(np.square(x), axes)
    flat, whole = x.reshape(len(x), size), size - size % _LONGEST_LINE
    lines = flat[:, :whole].reshape(len(x), -1, _LONGEST_LINE)
    kernels.for_each_line(_add_squares, [sums := np.empty((*lines.shape[:2], 1), x.dtype)], [lines])
    return sums[..., 0].sum(1) + np.square(flat[:, whole:]).sum(1)


def _add_to(total: Any, x: Any) -> None:
    total.store(total + x)


def _sum(total: Any, x: Any) -> None:
    total.store(x.sum())


def _mean(total: Any, x: Any) -> None:
    total.store(x.mean())


def _add_squares(total: Any, x: Any) -> None:
    total.store((x * x).sum())
