"""Pooling. The ops are channels-last, and the functions below them take channels-first images."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ipusim.ops.elementwise import masked
from ipusim.ops.reduction import ReduceMean
from ipusim.ops.windows import Sliding, Window, Windowed, channels_first, channels_last, spatial_shape
from ipusim.types import INT32, Shape, TensorType
from ipusim.value import Value, constant


class _Pool(Windowed, abstract=True):
    def infer(self, x: TensorType) -> TensorType:
        return self.resized(x, self.window.size, self.window.positions)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return outputs[0].size * math.prod(self.window.kernel)


class _PoolGrad(Windowed, abstract=True):
    def infer(self, dy: TensorType, *saved: TensorType) -> TensorType:
        return self.resized(dy, self.window.positions, self.window.size)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return inputs[0].size * math.prod(self.window.kernel)


class MaxPool(_Pool):
    """Of equal maxima, the first gets the gradient."""

    exact = True

    def run(self, x: np.ndarray) -> np.ndarray:
        return _fold_taps(np.maximum, self.window, self.window.pad(x, -np.inf))

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return MaxPoolGrad(self.geometry)(dy, x, y)


class MaxPoolGrad(_PoolGrad):
    def run(self, dy: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        shares = (masked(dy, won) for won in _winners(self.window, x, y))
        return _spread_taps(self.window, shares, max(map(len, (dy, x, y))), dy)


class MaxPoolPositions(Windowed):
    """Given a `MaxPool`'s input and output, the flat position within its image of each maximum."""

    column_major: bool = False
    differentiable = False

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        return y.with_dtype(INT32)

    def run(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        window = self.window
        pixels = np.arange(math.prod(window.size), dtype=INT32)
        pixels = pixels.reshape((*window.size, 1), order="F" if self.column_major else "C")
        taps = zip(window.taps(window.pad(pixels)), _winners(window, x, y))
        return functools.reduce(np.add, (tap * won for tap, won in taps))


class AveragePool(_Pool):
    counted_padding: Shape | None = None
    """How much padding behind each axis counts in the average, along with all in front. With None, none counts."""

    def run(self, x: np.ndarray) -> np.ndarray:
        total = _fold_taps(np.add, self.window, self.window.pad(x))
        total /= _counts(self.window, self.counted_padding, x.dtype)
        return total

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return AveragePoolGrad(self.geometry, self.counted_padding)(dy)


class AveragePoolGrad(_PoolGrad):
    counted_padding: Shape | None = None

    def run(self, dy: np.ndarray) -> np.ndarray:
        share = dy / _counts(self.window, self.counted_padding, dy.dtype)
        return _spread_taps(self.window, [share] * math.prod(self.window.kernel), len(dy), dy)

    def grad(self, dx: Value, dy: Value, x: Value) -> Value:
        return AveragePool(self.geometry, self.counted_padding)(dx)


def max_pool(x: Value, kernel: Sequence[int], sliding: Sliding, ceil_mode: bool = False) -> Value:
    """The largest pixel of each window. `ceil_mode` keeps a last window that overhangs the image."""
    window, _ = sliding.over(spatial_shape(x), kernel, ceil_mode)
    return channels_first(MaxPool(window)(channels_last(x)))


def max_pool_indices(
    x: Value, y: Value, kernel: Sequence[int], sliding: Sliding, ceil_mode: bool = False, column_major: bool = False
) -> Value:
    """Where in the flattened `x` each element of its max pool `y` comes from."""
    window, _ = sliding.over(spatial_shape(x), kernel, ceil_mode)
    positions = channels_first(MaxPoolPositions(window, column_major)(channels_last(x), channels_last(y)))
    images = np.arange(x.shape[0] * x.shape[1], dtype=INT32).reshape(*x.shape[:2], *(1,) * len(window.size))
    return positions + constant(images * math.prod(window.size))


def average_pool(
    x: Value, kernel: Sequence[int], sliding: Sliding, ceil_mode: bool = False, count_padding: bool = False
) -> Value:
    """The mean of each window. With `count_padding`, the padding counts as zeros."""
    window, after = sliding.over(spatial_shape(x), kernel, ceil_mode)
    return channels_first(AveragePool(window, after if count_padding else None)(channels_last(x)))


def sum_pool(x: Value, kernel: Sequence[int], sliding: Sliding, ceil_mode: bool = False) -> Value:
    """The sum of each window."""
    window, _ = sliding.over(spatial_shape(x), kernel, ceil_mode)
    return channels_first(AveragePool(window, window.extent)(channels_last(x))) * math.prod(window.kernel)


def global_average_pool(x: Value) -> Value:
    """The mean of each channel. The spatial axes are kept, with length 1."""
    rank = len(spatial_shape(x))
    return ReduceMean(tuple(range(1, rank + 1)))(channels_last(x)).reshape((*x.shape[:2], *(1,) * rank))


def _fold_taps(combine: np.ufunc, window: Window, padded: np.ndarray) -> np.ndarray:
    first, *others = window.taps(padded)
    result = combine(first, others[0]) if others else first.copy()
    for tap in others[1:]:
        combine(result, tap, out=result)
    return result


def _spread_taps(window: Window, shares: Iterable[np.ndarray], rows: int, dy: np.ndarray) -> np.ndarray:
    """Add each tap's share of a gradient to the pixels that the tap read."""
    tiled = window.strides == window.kernel == window.spans  # Every pixel is read exactly once.
    padded = (np.empty if tiled else np.zeros)((rows, dy.shape[1], *window.extent, dy.shape[-1]), dy.dtype)
    for tap, share in zip(window.taps(padded), shares):
        if tiled:
            tap[...] = share
        else:
            tap += share
    return window.unpad(padded)


def _winners(window: Window, x: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
    """For each tap, a mask of the windows in which it is the first to read the maximum `y`."""
    undecided = np.ones((max(len(x), len(y)), *y.shape[1:]), bool)
    for tap in window.taps(window.pad(x, np.nan)):
        won = tap == y
        won &= undecided
        undecided ^= won
        yield won


@functools.lru_cache(maxsize=256)
def _counts(window: Window, counted_padding: Shape | None, dtype: np.dtype) -> np.ndarray:
    """How many taps of each window count towards its average, as `[*positions, 1]`, or as one number if all agree."""
    counts = []
    for axis, (size, positions, kernel, stride, dilation, before) in enumerate(zip(*window)):
        read = np.add.outer(np.arange(positions) * stride - before, np.arange(kernel) * dilation)
        counted = (read >= 0) & (read < size) if counted_padding is None else read < size + counted_padding[axis]
        counts.append(np.maximum(counted.sum(1), 1))
    product = functools.reduce(np.multiply.outer, counts).astype(dtype)
    distinct = np.unique(product)
    return distinct if len(distinct) == 1 else product[..., None]
