"""Reading images at computed positions, and adding patches into them. Gathers and scatters supply the gradients."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from ipusim.ops.arithmetic import Floor, Remainder, Round, clip
from ipusim.ops.elementwise import Abs, where, widened
from ipusim.ops.gather import Gather, ScatterSum
from ipusim.ops.logic import And
from ipusim.ops.matmul import matmul
from ipusim.ops.shape import Detach
from ipusim.ops.slicing import Split
from ipusim.ops.windows import Sliding, spatial_shape
from ipusim.types import INT32, Shape, check, check_float, is_float
from ipusim.value import Value, constant

MODES = ("nearest", "linear", "cubic")
PADDINGS = ("zeros", "border", "reflection")
_CUBIC = -0.75
"""The parameter of Keys's cubic kernel that ONNX and PyTorch use."""
_Taps = list[tuple[Value, Value]]
"""Along one axis, the pixels that each point reads, as whole floats, and their weights. All are `[batch, points]`."""


def grid_sample(
    x: Value, grid: Value, mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Value:
    """Read `[batch, channels, *space]` images at the points of `grid`, as `torch.nn.functional.grid_sample` does.

    The last axis of `grid` holds a point's coordinates, from the last spatial axis to the first. -1 and 1 are the
    edges of the image, or with `align_corners` the centres of its outer pixels.
    """
    size = spatial_shape(x)
    check(mode in MODES, f"Unknown sampling mode '{mode}'. Use one of {', '.join(MODES)}.")
    check(padding in PADDINGS, f"Unknown padding mode '{padding}'. Use one of {', '.join(PADDINGS)}.")
    check_float(grid.type)
    check(
        grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(size)),
        f"The grid for {x.type} must have shape [{x.shape[0]}, *{len(size)} lengths, {len(size)}], not {grid.type}.",
    )
    batch, points = x.shape[0], math.prod(grid.shape[1:-1])
    images = (widened(x) if is_float(x.dtype) else x.astype(np.float64)).reshape((*x.shape[:2], math.prod(size)))
    coordinates = Split(2, (1,) * len(size)).apply(widened(grid).reshape((batch, points, len(size))))[::-1]
    axes = [
        _taps(along.reshape((batch, points)), length, mode, padding, align_corners)
        for along, length in zip(coordinates, size)
    ]
    return _interpolated(images, size, axes).astype(x.dtype).reshape((*x.shape[:2], *grid.shape[1:-1]))


def deformable_conv(
    x: Value, w: Value, offsets: Value, mask: Value | None, sliding: Sliding, groups: int = 1, offset_groups: int = 1
) -> Value:
    """Convolve channels-first images, with each tap moved by its offset, as `torchvision.ops.deform_conv2d` does.

    `offsets` is `[batch, offset_groups * taps * axes, *output]`, in pixels. `mask` scales what each tap reads.
    """
    size = spatial_shape(x)
    window, _ = sliding.over(size, w.shape[2:])
    (batch, channels), taps, windows = x.shape[:2], math.prod(window.kernel), math.prod(window.positions)
    check(
        min(groups, offset_groups) > 0
        and w.shape[1] * groups == channels
        and w.shape[0] % groups == channels % offset_groups == 0,
        f"The filters, {w.type}, do not fit {x.type} in {groups} groups and {offset_groups} groups of offsets.",
    )
    for name, given, each in (("offsets", offsets, len(size)), ("mask", mask, 1)):
        shape = (batch, offset_groups * taps * each, *window.positions)
        if given is not None:
            check(given.shape == shape, f"The {name} must have shape {list(shape)}, not {given.type}.")
    count, points = batch * offset_groups, taps * windows
    shifts = Split(2, (1,) * len(size)).apply(widened(offsets).reshape((count, taps, len(size), windows)))
    tap, position = (np.indices(lengths).reshape(len(size), -1) for lengths in (window.kernel, window.positions))
    axes = []
    for axis, shift in enumerate(shifts):
        pixels = tap[axis, :, None] * window.dilations[axis] + position[axis] * window.strides[axis]
        unmoved = constant((pixels - window.before[axis]).astype(shift.dtype).ravel())
        axes.append(_linear_taps(shift.reshape((count, points)) + unmoved))
    read = _interpolated(widened(x).reshape((count, channels // offset_groups, math.prod(size))), size, axes)
    if mask is not None:
        read = read * widened(mask).reshape((count, 1, points))
    filters = widened(w).reshape((groups, w.shape[0] // groups, w.shape[1] * taps))
    y = matmul(filters, read.reshape((batch, groups, w.shape[1] * taps, windows)))
    return y.astype(x.dtype).reshape((batch, w.shape[0], *window.positions))


def fold_patches(columns: Value, size: Shape, kernel: Shape, sliding: Sliding) -> Value:
    """Add `[batch, channels * taps, windows]` into `[batch, channels, *size]`, as `torch.nn.functional.fold` does."""
    window, _ = sliding.over(size, kernel)
    taps, windows = math.prod(window.kernel), math.prod(window.positions)
    check(
        columns.rank == 3 and columns.shape[1] % taps == 0 and columns.shape[2] == windows,
        f"Expected columns of shape [batch, channels * {taps}, {windows}], but got {columns.type}.",
    )
    pixels = window.pad(np.arange(math.prod(size), dtype=INT32).reshape(*size, 1), -1)
    read = constant(np.stack(list(window.taps(pixels))).ravel())
    leading = (columns.shape[0], columns.shape[1] // taps)
    total = ScatterSum(2, (*leading, math.prod(size)), wraps=False)(read, columns.reshape((*leading, taps * windows)))
    return total.reshape((*leading, *size))


def _interpolated(images: Value, size: Shape, axes: Sequence[_Taps]) -> Value:
    """Read `[batch, channels, pixels]` at the points that the taps describe, giving `[batch, channels, points]`."""
    terms = []
    for corner in itertools.product(*axes):
        picked = Gather(2, batch_dims=1, wraps=False)(images, _flat_index([pixel for pixel, _ in corner], size))
        weight = functools.reduce(operator.mul, [weight for _, weight in corner])
        terms.append(picked * weight.astype(images.dtype).reshape((weight.shape[0], 1, weight.shape[1])))
    return functools.reduce(operator.add, terms)


def _linear_taps(position: Value) -> _Taps:
    first = Detach()(Floor()(position))
    fraction = position - first
    return [(first, 1 - fraction), (first + 1, fraction)]


def _taps(coordinate: Value, length: int, mode: str, padding: str, align_corners: bool) -> _Taps:
    def padded(position: Value) -> Value:
        if padding == "reflection" and (span := length - align_corners):
            edge = 0 if align_corners else -0.5
            position = (edge + span) - Abs()(Remainder()(position - edge, position.lift(2 * span)) - span)
        return position if padding == "zeros" else clip(position, 0, length - 1)

    position = (coordinate + 1) / 2 * (length - 1) if align_corners else ((coordinate + 1) * length - 1) / 2
    if mode == "nearest":
        return [(pixel := Round()(padded(position)), pixel * 0 + 1)]
    if mode == "linear":
        return _linear_taps(padded(position))
    first = Detach()(Floor()(position))
    t = position - first
    weights = _far(t + 1), _near(t), _near(1 - t), _far(2 - t)
    return [(padded(first + offset), weight) for offset, weight in enumerate(weights, -1)]


def _near(distance: Value) -> Value:
    return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1


def _far(distance: Value) -> Value:
    return _CUBIC * (((distance - 5) * distance + 8) * distance - 4)


def _flat_index(pixels: Sequence[Value], size: Shape) -> Value:
    """Return the position of each pixel in the flattened image, or -1 if it lies outside."""
    inside = functools.reduce(And(), [And()(pixel > -1, pixel < length) for pixel, length in zip(pixels, size)])
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    offsets = [where(inside, pixel, 0).astype(INT32) * stride for pixel, stride in zip(pixels, strides)]
    return where(inside, functools.reduce(operator.add, offsets), -1)
