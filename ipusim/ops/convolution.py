"""Convolution and its two gradients. Images are channels-last, and filters are `[*kernel, inputs / groups, outputs]`.

Windows are unfolded into the rows of a matrix, a piece at a time so that it stays in cache, and multiplied by BLAS.
How a replica is cut into pieces depends on its shapes alone, so neither its neighbours nor threads change its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ipusim.ops.shape import Transpose, with_rows
from ipusim.ops.windows import (
    Sliding,
    Window,
    Windowed,
    channels_first,
    channels_last,
    check_output_size,
    in_space,
    spatial_shape,
)
from ipusim.pool import map_shares
from ipusim.types import Shape, TensorType, check, check_same_dtype
from ipusim.value import Value

T = TypeVar("T")
Piece = tuple[slice, slice]
"""Some images, and a range of window positions along their first spatial axis."""

_PIECE_ELEMENTS = 2**17
_FEWEST_WINDOWS = 512  # BLAS repacks the filters in every call, which a shorter matrix would not repay.
_PIECES_PER_SUM = 4
_MOST_SUMS = 8
_THREADED_PRODUCTS = 2**23


class _Convolution(Windowed, abstract=True):
    groups: int = 1

    def _flops(self, y: TensorType, w: TensorType) -> int:
        return 2 * y.size * math.prod(w.shape[:-1])


class Conv(_Convolution):
    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        check_same_dtype(x, w)
        expected = (*self.window.kernel, x.shape[-1] // self.groups)
        check(w.shape[:-1] == expected, f"Expected filters whose shape starts with {list(expected)}.")
        return self.resized(x, self.window.size, self.window.positions, w.shape[-1])

    def run(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return _correlate(x, w, self.window, self.groups)

    def grad(self, dy: Value, x: Value, w: Value, y: Value) -> tuple[Value, Value]:
        return ConvTranspose(self.geometry, self.groups)(dy, w), ConvFilterGrad(self.geometry, self.groups)(x, dy)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return self._flops(outputs[0], inputs[1])


class ConvTranspose(_Convolution):
    """The transpose of the `Conv` that has the same window and filters, and so the gradient of its images."""

    def infer(self, y: TensorType, w: TensorType) -> TensorType:
        check_same_dtype(y, w)
        check(w.shape[-1] == y.shape[-1], f"Expected filters whose last axis has length {y.shape[-1]}.")
        return self.resized(y, self.window.positions, self.window.size, w.shape[-2] * self.groups)

    def run(self, y: np.ndarray, w: np.ndarray) -> np.ndarray:
        window, groups = self.window, self.groups
        swapped = w.reshape(*w.shape[:-1], groups, w.shape[-1] // groups).swapaxes(-1, -3)
        swapped = swapped.reshape(*swapped.shape[:-2], groups * w.shape[-2])
        x = np.empty((max(len(y), len(w)), y.shape[1], *window.size, swapped.shape[-1]), y.dtype)
        # Pixels that are a stride apart meet the same taps, so each such phase is a convolution of stride 1.
        for phase in np.ndindex(window.strides):
            pixels = x[in_space(slice(first, None, s) for first, s in zip(phase, window.strides))]
            taps, reverse = _phase_window(window, phase)
            _correlate(y, swapped[(slice(None), *taps)], reverse, groups, pixels)
        return x

    def grad(self, dx: Value, y: Value, w: Value, x: Value) -> tuple[Value, Value]:
        return Conv(self.geometry, self.groups)(dx, w), ConvFilterGrad(self.geometry, self.groups)(dx, y)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return self._flops(*inputs)


class ConvFilterGrad(_Convolution):
    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        check_same_dtype(x, dy)
        return x.with_shape((*self.window.kernel, x.shape[-1] // self.groups, dy.shape[-1]))

    def run(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        window, groups, rows = self.window, self.groups, max(len(x), len(dy))
        shape = (*window.kernel, x.shape[-1] // groups, dy.shape[-1])
        if not x.size or not dy.size:
            return np.zeros((rows, *shape), x.dtype)
        padded, dy = with_rows(window.pad(x), rows), with_rows(dy, rows)
        if groups == x.shape[-1] == dy.shape[-1] > 1:
            sums = [(tap * dy).reshape(rows, -1, groups).sum(1) for tap in window.taps(padded)]
            return np.stack(sums, 1).reshape(rows, *shape)
        pieces = _pieces(x.shape[1], window, x.shape[-1])
        count = min(-(-len(pieces) // _PIECES_PER_SUM), _MOST_SUMS)  # Separate sums, for separate threads.
        totals = np.empty((count, rows, groups, math.prod(shape[:-1]), shape[-1] // groups), x.dtype)

        def add_up(row: int, index: int) -> None:
            patches, total = window.patches(padded[row]), totals[index, row]
            for number, piece in enumerate(pieces[index::count]):
                factors = _unfold(patches[piece], len(window.size), groups).mT, _by_group(dy[row][piece], groups)
                if number:
                    total += np.matmul(*factors)
                else:
                    np.matmul(*factors, out=total)

        _for_each(add_up, rows, range(count), dy.size * totals.shape[-2])
        for other in totals[1:]:
            totals[0] += other
        return totals[0].swapaxes(1, 2).copy().reshape(rows, *shape)

    def grad(self, dw: Value, x: Value, dy: Value, w: Value) -> tuple[Value, Value]:
        return ConvTranspose(self.geometry, self.groups)(dy, dw), Conv(self.geometry, self.groups)(x, dw)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return self._flops(inputs[1], outputs[0])


def conv(x: Value, w: Value, bias: Value | None, sliding: Sliding, groups: int = 1) -> Value:
    """Convolve channels-first images with filters `[outputs, inputs / groups, *kernel]`."""
    _check_filters(x, w, groups)
    check(
        x.shape[1] == w.shape[1] * groups,
        f"Invalid value for group ({groups}): the number of input channels ({x.shape[1]}) must equal the group count "
        f"times axis 1 of the weights ({w.shape[1]}).",
    )
    window, _ = sliding.over(x.shape[2:], w.shape[2:])
    return _finish(Conv(window, groups)(channels_last(x), _kernel_first(w)), bias)


def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None,
    sliding: Sliding,
    groups: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    popart_rounding: bool = False,
) -> Value:
    """The transposed convolution of channels-first images with filters `[inputs, outputs / groups, *kernel]`.

    `output_shape` replaces the padding. If it leaves an odd amount to crop, ONNX takes the extra pixel from the front
    unless `auto_pad` is SAME_UPPER; `popart_rounding` does the opposite.
    """
    _check_filters(x, w, groups)
    check(x.shape[1] == w.shape[0], f"The input has {x.shape[1]} channels, but axis 0 of the weights has {w.shape[0]}.")
    positions, rank = x.shape[2:], x.rank - 2
    kernel, strides, dilations, pads = sliding.checked(w.shape[2:], rank)
    extra = tuple(output_padding) or (0,) * rank
    check(len(extra) == rank and min(extra) >= 0, f"output_padding must be {rank} non-negative numbers, not {extra}.")
    window = Window((), positions, kernel, strides, dilations, pads[:rank])
    whole = [extent + more for extent, more in zip(window.extent, extra)]
    size = [length - before - after for length, before, after in zip(whole, pads, pads[rank:])]
    if len(output_shape) or sliding.auto_pad.startswith("SAME"):
        check(len(output_shape) in (0, rank, x.rank), f"output_shape must have {rank} or {x.rank} entries.")
        size = [int(length) for length in output_shape[-rank:]] or [p * s for p, s in zip(positions, strides)]
        odd_in_front = (sliding.auto_pad == "SAME_UPPER") == (popart_rounding and len(output_shape) > 0)
        window = window._replace(before=tuple((max(a - b, 0) + odd_in_front) // 2 for a, b in zip(whole, size)))
    check_output_size(size)
    return _finish(ConvTranspose(window._replace(size=tuple(size)), groups)(channels_last(x), _kernel_first(w)), bias)


def _check_filters(x: Value, w: Value, groups: int) -> None:
    spatial_shape(x)
    check(w.rank == x.rank, f"The input, {x.type}, and the weights, {w.type}, must have the same rank.")
    check(groups > 0, f"Invalid value for group ({groups}): it must be at least 1.")
    check(
        w.shape[0] % groups == 0,
        f"Invalid value for group ({groups}): it must divide axis 0 of the weights ({w.shape[0]}).",
    )


def _kernel_first(w: Value) -> Value:
    return Transpose((*range(2, w.rank), 1, 0))(w)


def _finish(y: Value, bias: Value | None) -> Value:
    if bias is not None:
        check(
            bias.shape == y.shape[-1:],
            f"The bias, {bias.type}, must hold one value for each of {y.shape[-1]} channels.",
        )
        y = y + bias
    return channels_first(y)


def _correlate(x: np.ndarray, w: np.ndarray, window: Window, groups: int, out: np.ndarray | None = None) -> np.ndarray:
    rows = max(len(x), len(w))
    y = np.empty((rows, x.shape[1], *window.positions, w.shape[-1]), x.dtype) if out is None else out
    if not (x.size and w.size and y.size):
        y.fill(0)
        return y
    padded = with_rows(window.pad(x), rows)
    if groups == x.shape[-1] == w.shape[-1] > 1:  # One channel a group makes matrices too thin for BLAS.
        y.fill(0)
        for tap, weight in zip(window.taps(padded), w.reshape(len(w), -1, groups).swapaxes(0, 1)):
            y += tap * weight.reshape(len(w), *(1,) * (y.ndim - 2), groups)
        return y
    filters = np.ascontiguousarray(w.reshape(len(w), -1, groups, w.shape[-1] // groups).swapaxes(1, 2))

    def multiply(row: int, piece: Piece) -> None:
        unfolded, result = _unfold(window.patches(padded[row])[piece], len(window.size), groups), y[row][piece]
        if groups == 1 and result.flags.c_contiguous:
            np.matmul(unfolded, filters[row % len(w)], out=_by_group(result, 1))
        else:
            result[...] = np.matmul(unfolded, filters[row % len(w)]).swapaxes(0, 1).reshape(result.shape)

    _for_each(multiply, rows, _pieces(x.shape[1], window, x.shape[-1]), y.size * filters.shape[-2])
    return y


def _phase_window(window: Window, phase: Shape) -> tuple[tuple[slice, ...], Window]:
    """The taps that reach the pixels `phase::strides`, last first, and the window over the output that gathers them."""
    taps, axes = [], []
    for first, size, _, k, stride, dilation, before in zip(phase, *window):
        reaching = [tap for tap in range(k) if (first + before - tap * dilation) % stride == 0]
        common, last = math.gcd(stride, dilation), max(reaching, default=0)
        taps.append(slice(last, None, -stride // common) if reaching else slice(0))
        padding = (last * dilation - first - before) // stride
        axes.append((len(range(first, size, stride)), len(reaching), 1, dilation // common, padding))
    return tuple(taps), Window(window.positions, *zip(*axes))


def _pieces(batch: int, window: Window, channels: int) -> list[Piece]:
    windows = max(_PIECE_ELEMENTS // (math.prod(window.kernel) * channels), _FEWEST_WINDOWS)
    if images := windows // math.prod(window.positions):
        return [(slice(first, first + images), slice(None)) for first in range(0, batch, images)]
    lines = max(windows // math.prod(window.positions[1:]), 1)
    bands = [slice(first, first + lines) for first in range(0, window.positions[0], lines)]
    return [(slice(image, image + 1), band) for image in range(batch) for band in bands]


def _unfold(patches: np.ndarray, rank: int, groups: int) -> np.ndarray:
    """Copy patches into one matrix per group, with a row for each window."""
    grouped = patches.reshape(*patches.shape[:-1], groups, -1)
    grouped = grouped.transpose(-2, *range(patches.ndim - 1), -1)
    return grouped.copy().reshape(groups, math.prod(patches.shape[: rank + 1]), -1)


def _by_group(y: np.ndarray, groups: int) -> np.ndarray:
    return np.ascontiguousarray(y.reshape(-1, groups, y.shape[-1] // groups).swapaxes(0, 1))


def _for_each(work: Callable[[int, T], None], rows: int, parts: Sequence[T], products: int) -> None:
    """Call `work(row, part)` on every pair, on several threads if there are enough products to repay waking them."""

    def run(tasks: Sequence[tuple[int, T]]) -> None:
        for task in tasks:
            work(*task)

    tasks = [(row, part) for row in range(rows) for part in parts]
    if products < _THREADED_PRODUCTS:
        run(tasks)
    else:
        map_shares(run, tasks)
