"""Layer, group, instance and batch normalisation, which are one op over different axes, and local response norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from ipusim.errors import popart_exception
from ipusim.kernels import batch_norm_lines, layer_norm_lines
from ipusim.kernels.summing import summed
from ipusim.op import Op
from ipusim.ops.arithmetic import power
from ipusim.ops.elementwise import Sqrt, aligned, widened
from ipusim.ops.pooling import AveragePool
from ipusim.ops.shape import Identity, Transpose, broadcast_to, reduced_shape
from ipusim.ops.windows import Sliding, channels_first, channels_last
from ipusim.types import FLOAT32, Shape, TensorType, broadcast_shape, check, check_float, check_same_dtype
from ipusim.value import Value, zeros_like


class Normalize(Op):
    """Return `(x - mean) / sqrt(variance + epsilon) * scale + bias`, and that mean and variance over `axes`.

    The statistics keep their reduced axes, and at least float32 precision. The variance is taken of the centred
    values, so a large mean does not cancel it.
    """

    axes: Shape
    epsilon: float

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType) -> tuple[TensorType, ...]:
        check_float(x)
        check_same_dtype(x, scale, bias)
        reduced_shape(x, self.axes)
        fits = scale.shape == bias.shape and broadcast_shape(x.shape, scale.shape) == x.shape
        check(fits, "The scale and the bias must have one shape, which broadcasts to that of the input.")
        kept = (1 if axis in self.axes else length for axis, length in enumerate(x.shape))
        statistic = TensorType(kept, np.promote_types(x.dtype, FLOAT32))
        return x, statistic, statistic

    def run(self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
        if compiled := _compiled_form(x.shape[1:], scale.shape[1:], x.dtype, self.axes):
            return compiled.normalize(x, scale, bias, len(self.axes), self.epsilon)
        x, scale, bias = aligned((x, scale, bias))
        count = _count(x.shape[1:], self.axes)
        mean = _sum(x, self.axes) / count
        y = x - mean
        variance = _sum_of_products(y, y, self.axes) / count
        y *= 1 / np.sqrt(variance + self.epsilon)
        y = _update(np.multiply, y, scale)
        return _update(np.add, y, bias), mean, variance

    def is_compiled(self, x: TensorType, scale: TensorType, bias: TensorType) -> bool:
        return _compiled_form(x.shape, scale.shape, x.dtype, self.axes) is not None

    def grad(self, dys: tuple[Value | None, ...], *saved: Value) -> tuple[Value, ...]:
        (dy, dmean, dvariance), (x, scale, _, y, mean, variance) = dys, saved
        dx, dscale, dbias = NormalizeGrad(self.axes, self.epsilon).apply(dy or zeros_like(y), x, scale, mean, variance)
        count = _count(x.shape, self.axes)
        if dmean:
            dx = dx + (dmean / count).astype(x.dtype)
        if dvariance:
            dx = dx + ((x.astype(mean.dtype) - mean) * (dvariance * (2 / count))).astype(x.dtype)
        return dx, dscale, dbias

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 7 * inputs[0].size


class NormalizeGrad(Op):
    """The gradients of the input, the scale and the bias."""

    axes: Shape
    epsilon: float

    def infer(self, dy: TensorType, x: TensorType, scale: TensorType, *statistics: TensorType) -> list[TensorType]:
        return [x, scale, scale]

    def run(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        dy, x, scale, mean, variance = inputs
        if compiled := _compiled_form(x.shape[1:], scale.shape[1:], x.dtype, self.axes):
            return compiled.gradients(dy, x, scale, mean, variance, self.epsilon)
        dy, x, scale, mean, variance = aligned(inputs)
        count, inverse = _count(x.shape[1:], self.axes), 1 / np.sqrt(variance + self.epsilon)
        whitened = _update(np.multiply, x - mean, inverse)
        shared = tuple(axis for axis, length in enumerate(scale.shape[1:]) if length == 1)
        dscale, dbias = _sum_of_products(dy, whitened, shared), _sum(dy, shared)
        dx = dy * scale
        if shared == self.axes:  # Batch norm: the sums are those just taken for the scale and the bias.
            along, offset = dscale * scale, dbias * scale
        else:
            along, offset = _sum_of_products(dx, whitened, self.axes), _sum(dx, self.axes)
        dx = _update(np.subtract, dx, _update(np.multiply, whitened, along / count))
        dx -= offset / count
        dx *= inverse
        return dx, *(d.reshape(len(d), *inputs[2].shape[1:]) for d in (dscale, dbias))

    def is_compiled(self, dy: TensorType, x: TensorType, scale: TensorType, *statistics: TensorType) -> bool:
        return _compiled_form(x.shape, scale.shape, x.dtype, self.axes) is not None

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 13 * inputs[0].size


class FrozenBatchNorm(Identity):
    """Marks the result of a batch norm in inference mode, through which PopART refuses to train."""

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        raise popart_exception(
            "To use the BatchNorm Op in inference mode during training, it has to be detached first. "
            "Detach its result, or give it 5 outputs to train it."
        )


def layer_norm(x: Value, scale: Value, bias: Value, axis: int, epsilon: float) -> tuple[Value, ...]:
    """Normalise over the axes from `axis` on. Return the result, the mean and the variance."""
    shape = broadcast_shape(scale.shape, bias.shape)
    return Normalize(tuple(range(axis, x.rank)), epsilon).apply(x, *(broadcast_to(p, shape) for p in (scale, bias)))


def group_norm(
    x: Value, scale: Value, bias: Value, groups: int, epsilon: float, strided: bool = False
) -> tuple[Value, Value, Value]:
    """Normalise groups of adjacent channels, or with `strided` of channels that are `groups` apart.

    `x` is `[batch, channels, ...]`. Return the result, and the mean and variance as `[batch * groups]`.
    """
    channels = _channels(x, scale=scale, bias=bias)
    check(
        groups > 0 and channels % groups == 0, f"The number of groups, {groups}, must divide the {channels} channels."
    )
    batch, members, pixels = x.shape[0], channels // groups, math.prod(x.shape[2:])
    if groups == pixels == 1:  # A layer norm: its tensors need no reshaping.
        y, mean, variance = Normalize((1,), epsilon).apply(x.reshape((batch, channels)), scale, bias)
    elif strided:
        swap = Transpose((0, 2, 1, 3))
        grouped = (
            swap(t.reshape((n, members, groups, p))) for t, n, p in ((x, batch, pixels), (scale, 1, 1), (bias, 1, 1))
        )
        y, mean, variance = Normalize((2, 3), epsilon).apply(*grouped)
        y = swap(y)
    else:
        parameters = (p.reshape((groups, members, 1)) for p in (scale, bias))
        y, mean, variance = Normalize((2, 3), epsilon).apply(x.reshape((batch, groups, members, pixels)), *parameters)
    return y.reshape(x.shape), mean.reshape((batch * groups,)), variance.reshape((batch * groups,))


def batch_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> tuple[Value, Value, Value]:
    """Normalise each channel of `[batch, channels, ...]` by this batch's mean and variance, and return those too."""
    _channels(x, scale=scale, bias=bias)
    y, mean, variance = Normalize(tuple(range(x.rank - 1)), epsilon).apply(channels_last(x), scale, bias)
    return channels_first(y), mean.reshape(scale.shape), variance.reshape(scale.shape)


def batch_norm_inference(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    """Normalise each channel of `[batch, channels, ...]` by the given mean and variance."""
    check_float(x.type)
    _channels(x, scale=scale, bias=bias, mean=mean, variance=variance)
    pixels = widened(channels_last(x))
    wide = pixels.dtype
    factor = scale.astype(wide) / Sqrt()(variance.astype(wide) + epsilon)
    y = (pixels - mean.astype(wide)) * factor + bias.astype(wide)
    return channels_first(y.astype(x.dtype))


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Divide by a power of the mean square over `size` neighbouring channels."""
    check_float(x.type)
    channels = _channels(x)
    # Seen as channels-last, these are one-dimensional images whose pixels are the channels.
    wide = widened(x).reshape((x.shape[0], channels, math.prod(x.shape[2:])))
    mean_square = AveragePool(*Sliding(auto_pad="SAME_UPPER").over((channels,), (size,)))(wide * wide)
    return (wide * power(mean_square * alpha + bias, -beta)).reshape(x.shape).astype(x.dtype)


def _compiled_form(x: Shape, scale: Shape, dtype: np.dtype, axes: Shape) -> ModuleType | None:
    return next((form for form in (layer_norm_lines, batch_norm_lines) if form.apply_to(x, scale, dtype, axes)), None)


def _channels(x: Value, **parameters: Value) -> int:
    check(x.rank >= 2, f"Expected a tensor [batch, channels, ...], but got {x.type}.")
    for name, parameter in parameters.items():
        check(
            parameter.shape == x.shape[1:2],
            f"The {name} must have shape [{x.shape[1]}], one value for each channel of {x.type}, "
            f"but it has shape {list(parameter.shape)}.",
        )
    return x.shape[1]


def _count(shape: Shape, axes: Shape) -> int:
    return max(math.prod(shape[axis] for axis in axes), 1)


def _update(ufunc: np.ufunc, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Apply `ufunc` in place, unless the result has more rows than the temporary `own`."""
    return ufunc(own, other, out=own if len(own) >= len(other) else None)


def _as_matrices(x: np.ndarray, split: int) -> np.ndarray:
    return x.reshape(len(x), math.prod(x.shape[1 : split + 1]), math.prod(x.shape[split + 1 :]))


def _kept(total: np.ndarray, x: np.ndarray, axes: Shape) -> np.ndarray:
    return total.reshape(len(total), *(1 if axis in axes else length for axis, length in enumerate(x.shape[1:])))


def _is_trailing(axes: Shape, x: np.ndarray) -> bool:
    return axes == tuple(range(x.ndim - 1 - len(axes), x.ndim - 1))


def _sum(x: np.ndarray, axes: Shape) -> np.ndarray:
    """Sum over `axes` and keep them. Along the first or last axes, BLAS is several times faster than a reduction."""
    if _is_trailing(axes, x):
        matrices = _as_matrices(x, x.ndim - 1 - len(axes))
        return _kept(np.vecdot(matrices, np.ones(matrices.shape[2], x.dtype)), x, axes)
    if axes == tuple(range(len(axes))):
        matrices = _as_matrices(x, len(axes))
        return _kept(np.ones(matrices.shape[1], x.dtype) @ matrices, x, axes)
    return summed(x, tuple(axis + 1 for axis in axes), keepdims=True)


def _sum_of_products(a: np.ndarray, b: np.ndarray, axes: Shape) -> np.ndarray:
    if not _is_trailing(axes, a):
        return _sum(a * b, axes)
    split = a.ndim - 1 - len(axes)
    return _kept(np.vecdot(_as_matrices(a, split), _as_matrices(b, split)), a, axes)
