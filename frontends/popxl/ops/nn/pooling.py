"""Pooling of `[batch, channels, *space]` tensors.

`padding` lists the padding in front of each axis, then that behind each. `in_dilations` puts zeros between the pixels
of the input, and `out_pads` puts zeros around the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from ipusim.ops import pooling
from ipusim.ops.roi_align import RoiAlign
from ipusim.ops.windows import spread_out
from ipusim.value import Value
from popxl.building import apply
from popxl.ops.nn.windows import Ints, PadType, listed, sliding
from popxl.tensor import Tensor


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Ints = None,
    padding: Ints = None,
    out_pads: Ints = None,
    dilation: Ints = None,
    in_dilations: Ints = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window, leaving the padding out."""
    windows = sliding(stride, padding, dilation, auto_pad)
    pool = partial(pooling.average_pool, kernel=kernel_size, sliding=windows, ceil_mode=ceil_mode)
    return _pooled(pool, t, in_dilations, out_pads)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Ints = None,
    padding: Ints = None,
    out_pads: Ints = None,
    dilation: Ints = None,
    in_dilations: Ints = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """The maximum of each window. `storage_order` would order its indices, which are not returned."""
    if storage_order not in ("row", "column"):
        raise ValueError(f"Unknown storage order {storage_order!r}. Use 'row' or 'column'.")
    windows = sliding(stride, padding, dilation, auto_pad)
    pool = partial(pooling.max_pool, kernel=kernel_size, sliding=windows, ceil_mode=ceil_mode)
    return _pooled(pool, t, in_dilations, out_pads)


def roi_align(
    t: Tensor, rois: Tensor, batch_index: Tensor, output_size: Sequence[int], spatial_scale: float, sampling_ratio: int
) -> Tensor:
    """Average each region `(x1, y1, x2, y2) * spatial_scale` of its image into a grid of `output_size` cells."""
    op = RoiAlign(tuple(map(int, output_size)), float(spatial_scale), int(sampling_ratio))
    return apply(op, t=t, rois=rois, batch_index=batch_index)


def _pooled(pool: Callable[[Value], Value], t: Tensor, in_dilations: Ints, out_pads: Ints) -> Tensor:
    dilations, pads = listed(in_dilations, default=1), listed(out_pads, default=0)
    return apply(lambda x: spread_out(pool(spread_out(x, dilations)), pads=pads), t=t)
