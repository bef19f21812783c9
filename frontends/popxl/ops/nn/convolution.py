"""Convolutions of `[batch, channels, *space]` tensors, with one or more spatial axes.

`padding` lists the padding in front of each axis, then that behind each. The last arguments tune Poplar's planner,
and change no value here.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ipusim.ops import convolution
from popxl.ops.nn.products import Product, multiply, multiply_float8, partials_name, with_hints
from popxl.ops.nn.windows import Ints, PadType, listed, sliding
from popxl.tensor import Tensor


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Ints = None,
) -> Tensor:
    """`weight` is `[outputs, channels / groups, *kernel]`."""
    hints = _hints(available_memory_proportions, partials_types, enable_conv_dithering)
    return with_hints(multiply(_forward(stride, padding, dilation, groups, pad_type), t=t, weight=weight), **hints)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Ints = None,
) -> Tensor:
    """The float16 `conv` of two float8 tensors, times `2**log2_scale`, an int32 scalar in [-32, 32)."""
    result = multiply_float8(_forward(stride, padding, dilation, groups, pad_type), log2_scale, t=t, weight=weight)
    return with_hints(result, **_hints(available_memory_proportions, ["half"], enable_conv_dithering))


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Ints = (),
    output_shape: Ints = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Ints = None,
) -> Tensor:
    """`weight` is `[channels, outputs / groups, *kernel]`. An `output_shape` decides the padding."""
    hints = _hints(available_memory_proportions, partials_types, enable_conv_dithering)
    product = _transposed(stride, padding, dilation, groups, pad_type, output_padding, output_shape)
    return with_hints(multiply(product, t=t, weight=weight), **hints)


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Ints = (),
    output_shape: Ints = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Ints = None,
) -> Tensor:
    """The float16 `conv_transpose` of two float8 tensors, times `2**log2_scale`, an int32 scalar in [-32, 32)."""
    product = _transposed(stride, padding, dilation, groups, pad_type, output_padding, output_shape)
    result = multiply_float8(product, log2_scale, t=t, weight=weight)
    return with_hints(result, **_hints(available_memory_proportions, ["half"], enable_conv_dithering))


def _forward(stride: Ints, padding: Ints, dilation: Ints, groups: int, pad_type: PadType) -> Product:
    return partial(convolution.conv, bias=None, sliding=sliding(stride, padding, dilation, pad_type), groups=groups)


def _transposed(
    stride: Ints, padding: Ints, dilation: Ints, groups: int, pad_type: PadType, extra: Ints, shape: Ints
) -> Product:
    return partial(
        convolution.conv_transpose,
        bias=None,
        sliding=sliding(stride, padding, dilation, pad_type),
        groups=groups,
        output_padding=listed(extra, default=0),
        output_shape=() if shape is None else shape,
        popart_rounding=True,
    )


def _hints(proportions: Sequence[float] | None, partials_types: Sequence[str] | None, dithering: Ints) -> dict:
    """Each option is a list, with an entry for the one convolution."""
    return {
        "available_memory_proportion": proportions[0] if proportions else None,
        "partials_type": partials_name(partials_types[0]) if partials_types else None,
        "enable_conv_dithering": bool(dithering[0]) if dithering else None,
    }
