"""Convolutions, pools, sampling and normalisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.ops.arithmetic import Remainder
from ipusim.ops.convolution import conv, conv_transpose
from ipusim.ops.elementwise import Sqrt, widened
from ipusim.ops.gather import Gather
from ipusim.ops.indexing import gather_elements
from ipusim.ops.matmul import matmul
from ipusim.ops.normalization import batch_norm, batch_norm_inference, group_norm, layer_norm
from ipusim.ops.pooling import average_pool, max_pool, max_pool_indices, sum_pool
from ipusim.ops.reduction import ArgMax, ReduceMean, reduce
from ipusim.ops.sampling import PADDINGS, grid_sample
from ipusim.ops.shape import move_axis
from ipusim.ops.windows import Sliding
from ipusim.types import FLOAT32, INT32, Shape, is_float
from ipusim.value import Value, constant, full
from poprep.compiler.layers import moved, unbiased
from poptorch._aten.registry import Call, converts

Sizes = Sequence[int]


def _per_axis(sizes: Sizes | int, rank: int) -> Shape:
    listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return listed * rank if len(listed) == 1 else listed


@converts("convolution")
def _convolution(
    c: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    rank = w.rank - 2
    sliding = Sliding(_per_axis(stride, rank), _per_axis(dilation, rank), _per_axis(padding, rank) * 2)
    if c.recorder.convolutions is not None:
        c.recorder.convolutions += 1
    if transposed:
        return conv_transpose(x, w, bias, sliding, groups, _per_axis(output_padding, rank))
    return conv(x, w, bias, sliding, groups)


def _windows(
    c: Call, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes | int, dilation: Sizes | int = 1
) -> tuple[Value, Shape, Sliding]:
    """Return batched images, the kernel, and the padding that gives PyTorch's number of windows in either mode."""
    rank = 3 if "3d" in c.name else 2
    x = x.reshape((1, *x.shape)) if x.rank == rank + 1 else x
    kernel, stride, before, dilation = (
        _per_axis(given, rank) for given in (kernel, stride or kernel, padding, dilation)
    )
    after = [
        max((count - 1) * step + spacing * (taps - 1) + 1 - length - start, 0)
        for count, length, taps, step, start, spacing in zip(
            c.shape[-rank:], x.shape[2:], kernel, stride, before, dilation
        )
    ]
    return x, kernel, Sliding(stride, dilation, (*before, *after))


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    c: Call, x: Value, kernel: Sizes, stride: Sizes = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Value, Value]:
    x, kernel, sliding = _windows(c, x if is_float(x.dtype) else x.astype(FLOAT32), kernel, stride, padding, dilation)
    y = max_pool(x, kernel, sliding)
    indices = max_pool_indices(x, y, kernel, sliding)
    return y, Remainder()(indices, indices.lift(math.prod(x.shape[2:])))


@converts("avg_pool2d avg_pool3d")
def _average_pool(
    c: Call,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    x, kernel, sliding = _windows(c, x, kernel, stride, padding)
    if divisor_override:
        return sum_pool(widened(x), kernel, sliding) / divisor_override
    if not (count_include_pad and any(sliding.pads[: len(kernel)])):
        return average_pool(x, kernel, sliding)
    counts = [  # What a window reaches beyond the padding, in ceil mode, does not count.
        np.minimum(taps, length + 2 * start - np.arange(count) * step)
        for count, length, taps, step, start in zip(
            c.shape[-len(kernel) :], x.shape[2:], kernel, sliding.strides, sliding.pads
        )
    ]
    return sum_pool(widened(x), kernel, sliding) / constant(functools.reduce(np.multiply.outer, counts).astype(FLOAT32))


def _adaptive_bounds(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    cells = np.arange(count)
    return cells * length // count, -(-(cells + 1) * length // count)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(c: Call, x: Value, size: Sizes) -> Value:
    x = widened(x)
    for axis, count in enumerate(size, x.rank - len(size)):
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if length % count == 0:
            x = reduce(ReduceMean, x.reshape((*before, count, length // count, *after)), (axis + 1,))
        else:
            starts, ends = _adaptive_bounds(length, count)
            pixels = np.arange(length)[:, None]
            shares = ((starts <= pixels) & (pixels < ends)) / (ends - starts)
            x = move_axis(matmul(move_axis(x, axis, x.rank - 1), constant(shares.astype(x.dtype))), x.rank - 1, axis)
    return x


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(c: Call, x: Value, size: Sizes) -> tuple[Value, Value]:
    """Gather each cell's pixels. A cell that is smaller than the others repeats its last."""
    planes, space = math.prod(x.shape[: -len(size)]), x.shape[-len(size) :]
    pixels = np.zeros((1, 1), INT32)
    for length, count in zip(space, size):
        starts, ends = _adaptive_bounds(length, count)
        own = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        pixels = (pixels[:, None, :, None] * length + own[:, None]).reshape(len(pixels) * count, -1).astype(INT32)
    flat = x.reshape((planes, math.prod(space)))
    winners = ArgMax(2)(Gather(1)(flat, constant(pixels)))
    indices = Gather(0)(
        constant(pixels.ravel()), winners + constant(np.arange(0, pixels.size, pixels.shape[1], dtype=INT32))
    )
    return gather_elements(flat, indices, 1), indices


@converts("grid_sampler_2d grid_sampler_3d")
def _grid_sample(c: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    return grid_sample(x, grid, ("linear", "nearest", "cubic")[mode], PADDINGS[padding], align_corners)


def _affine(x: Value, shape: Sizes, scale: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return (scale or full(shape, x.dtype, 1)).astype(x.dtype), (bias or full(shape, x.dtype, 0)).astype(x.dtype)


@converts("native_layer_norm")
def _layer_norm(c: Call, x: Value, shape: Sizes, scale: Any, bias: Any, epsilon: float) -> tuple[Value, ...]:
    y, mean, variance = layer_norm(x, *_affine(x, shape, scale, bias), x.rank - len(shape), epsilon)
    return y, mean, 1 / Sqrt()(variance + epsilon)


@converts("native_group_norm")
def _group_norm(
    c: Call, x: Value, scale: Any, bias: Any, batch: int, channels: int, pixels: int, groups: int, epsilon: float
) -> tuple[Value, ...]:
    strided = c.recorder.strided_group_norm
    y, mean, variance = group_norm(x, *_affine(x, (channels,), scale, bias), groups, epsilon, strided)
    return y, mean, 1 / Sqrt()(variance + epsilon)


@converts("native_batch_norm")
def _batch_norm(
    c: Call, x: Value, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, epsilon: float
) -> Value | tuple[Value, ...]:
    """Training moves the running statistics in place, although the op's schema does not say so."""
    recorder, (scale, bias) = c.recorder, _affine(x, x.shape[1:2], scale, bias)
    if not training:
        return batch_norm_inference(x, scale, bias, recorder.detached(mean), recorder.detached(variance), epsilon)
    y, own_mean, own_variance = batch_norm(x, scale, bias, epsilon)
    for tensor, running, own in zip(c.args[3:5], (mean, variance), (own_mean, unbiased(own_variance, x))):
        if tensor is not None:
            recorder.write(tensor, recorder.detached(moved(running, own, 1 - momentum, momentum)))
            recorder.own_statistics.add(recorder.alias(tensor).memory)
    return y, own_mean, 1 / Sqrt()(own_variance + epsilon)
