"""Convolution and its gradients. Images are channels-last, and filters are `[*kernel, inputs / groups, outputs]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ipusim import kernels
from ipusim.kernels import unfolding, winograd
from ipusim.kernels.contraction import copy, repays_compiling
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Transpose, move_axis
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
from ipusim.types import Shape, TensorType, check, check_same_dtype
from ipusim.value import Value

_DEPTHWISE_COST = 16  # NumPy has no BLAS for those, so each multiplication takes about this much longer.


class _Convolution(Windowed, abstract=True):
    groups: int = 1

    def _check_filters(self, x: TensorType, w: TensorType) -> None:
        check_same_dtype(x, w)
        expected = (*self.window.kernel, x.shape[-1] // self.groups)
        check(w.shape[:-1] == expected, f"Expected filters whose shape starts with {list(expected)}.")

    def _compiles(self, images: Shape, filters: Shape, dtype: np.dtype) -> bool:
        """Tell whether the compiled kernel handles operands that have these shapes on one replica."""
        products = images[0] * math.prod(self.window.positions) * math.prod(filters)
        is_depthwise = unfolding.is_depthwise(self.groups, filters[-2] * self.groups, filters[-1])
        return repays_compiling(dtype, products * (_DEPTHWISE_COST if is_depthwise else 1)) and math.prod(images) > 0

    def _flops(self, batch: int, w: TensorType) -> int:
        return 2 * batch * math.prod(self.window.positions) * w.size


class Conv(_Convolution):
    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        self._check_filters(x, w)
        return self.resized(x, self.window.size, self.window.positions, w.shape[-1])

    def run(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        y = np.empty((max(len(x), len(w)), x.shape[1], *self.window.positions, w.shape[-1]), x.dtype)
        _correlate(x, w, self.window, self.groups, y, self._compiles(x.shape[1:], w.shape[1:], x.dtype))
        return y

    def is_compiled(self, x: TensorType, w: TensorType) -> bool:
        return self._compiles(x.shape, w.shape, x.dtype)

    def grad(self, dy: Value, x: Value, w: Value, y: Value) -> tuple[Value, Value]:
        dx = ConvTranspose(self.geometry, self.groups)(dy, _exchange_channels(w, self.groups))
        return dx, ConvFilterGrad(self.geometry, self.groups)(x, dy)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return self._flops(inputs[0].shape[0], inputs[1])


class ConvTranspose(_Convolution):
    """The transpose of the `Conv` that has the same window, and these filters with their channels exchanged."""

    def infer(self, y: TensorType, w: TensorType) -> TensorType:
        self._check_filters(y, w)
        return self.resized(y, self.window.positions, self.window.size, w.shape[-1])

    def run(self, y: np.ndarray, w: np.ndarray) -> np.ndarray:
        window, compiled = self.window, self._compiles(y.shape[1:], w.shape[1:], y.dtype)
        x = np.empty((max(len(y), len(w)), y.shape[1], *window.size, w.shape[-1]), y.dtype)
        # Pixels that are a stride apart meet the same taps, so each such phase is a convolution of stride 1.
        for phase in np.ndindex(window.strides):
            pixels = x[in_space(slice(first, None, s) for first, s in zip(phase, window.strides))]
            taps, reverse = _phase_window(window, phase)
            _correlate(y, w[(slice(None), *taps)], reverse, self.groups, pixels, compiled)
        return x

    def is_compiled(self, y: TensorType, w: TensorType) -> bool:
        return self._compiles(y.shape, w.shape, y.dtype)

    def grad(self, dx: Value, y: Value, w: Value, x: Value) -> tuple[Value, Value]:
        dy = Conv(self.geometry, self.groups)(dx, _exchange_channels(w, self.groups))
        return dy, _exchange_channels(ConvFilterGrad(self.geometry, self.groups)(dx, y), self.groups)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return self._flops(inputs[0].shape[0], inputs[1])


class ConvFilterGrad(_Convolution):
    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        check_same_dtype(x, dy)
        return x.with_shape(self._filters(x.shape, dy.shape))

    def run(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        if not (x.size and dy.size):
            return np.zeros((1, *self._filters(x.shape, dy.shape)), x.dtype)
        if winograd.pays(self.window, self.groups, x.shape[1], x.shape[-1], dy.shape[-1]):
            return winograd.filter_gradient(x, dy, self.window)
        compiled = self._compiles(x.shape[1:], self._filters(x.shape, dy.shape), x.dtype)
        return unfolding.filter_gradient(x, dy, self.window, self.groups, compiled)

    def is_compiled(self, x: TensorType, dy: TensorType) -> bool:
        return self._compiles(x.shape, self._filters(x.shape, dy.shape), x.dtype)

    def _filters(self, x: Shape, dy: Shape) -> Shape:
        return *self.window.kernel, x[-1] // self.groups, dy[-1]

    def grad(self, dw: Value, x: Value, dy: Value, w: Value) -> tuple[Value, Value]:
        dx = ConvTranspose(self.geometry, self.groups)(dy, _exchange_channels(dw, self.groups))
        return dx, Conv(self.geometry, self.groups)(x, dw)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return self._flops(inputs[0].shape[0], outputs[0])


class Patches(Windowed, abstract=True):
    """A matrix with a row for each window of the images. No file holds this op."""

    exact = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(
            (x.shape[0] * math.prod(self.window.positions), math.prod(self.window.kernel) * x.shape[-1])
        )

    def run(self, x: np.ndarray) -> np.ndarray:
        patches = kernels.copied(self.window.patches(unfolding.pad(x, self.window, compiled=True)))
        return patches.reshape(len(x), -1, math.prod(self.window.kernel) * x.shape[-1])

    def is_compiled(self, x: TensorType) -> bool:
        return True


def conv(x: Value, w: Value, bias: Value | None, sliding: Sliding, groups: int = 1) -> Value:
    """Convolve channels-first images with filters `[outputs, inputs / groups, *kernel]`."""
    _check_groups(x, w, groups)
    check(
        x.shape[1] == w.shape[1] * groups,
        f"Invalid value for group ({groups}): the number of input channels ({x.shape[1]}) must equal the group count "
        f"times axis 1 of the weights ({w.shape[1]}).",
    )
    window, _ = sliding.over(x.shape[2:], w.shape[2:])
    if (
        groups == math.prod(window.kernel) == math.prod(window.strides) == 1
        and window.is_unpadded
        and x.dtype == w.dtype
    ):
        # A plain product reads the filters as they are stored, and can defer their gradient.
        pixels = channels_last(x).reshape((x.shape[0] * math.prod(window.size), x.shape[1]))
        y = MatMul(transpose_b=True)(pixels, w.reshape(w.shape[:2]))
        return _finish(y.reshape((x.shape[0], *window.size, w.shape[0])), bias)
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
    _check_groups(x, w, groups)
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
    op = ConvTranspose(window._replace(size=tuple(size)), groups)
    return _finish(op(channels_last(x), _exchange_channels(_kernel_first(w), groups)), bias)


def _check_groups(x: Value, w: Value, groups: int) -> None:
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


def _exchange_channels(w: Value, groups: int) -> Value:
    """Swap each group's inputs and outputs. It is an op of its own so that replicas with equal filters share it."""
    *kernel, inputs, outputs = w.shape
    if groups == 1:
        return move_axis(w, w.rank - 1, w.rank - 2)
    exchanged = Transpose((0, 3, 2, 1))(w.reshape((math.prod(kernel), inputs, groups, outputs // groups)))
    return exchanged.reshape((*kernel, outputs // groups, groups * inputs))


def _correlate(x: np.ndarray, w: np.ndarray, window: Window, groups: int, y: np.ndarray, compiled: bool) -> None:
    if not (x.size and w.size and y.size):
        copy(y, 0, compiled)
    elif winograd.pays(window, groups, x.shape[1], *w.shape[-2:]):
        winograd.correlate(x, w, window, y)
    else:
        unfolding.correlate(x, w, window, groups, y, compiled)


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
