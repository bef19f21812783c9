"""Resizing by interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ipusim.errors import popart_exception
from ipusim.ops.resize import Interpolation, Stretch
from popxl.building import apply
from popxl.tensor import Tensor


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    ] = "half_pixel",
) -> Tensor:
    """Scale each axis by its factor, as ONNX's Resize does in opset 11."""
    if len(scale_factor) != t.rank:
        raise ValueError(f"Expected a scale factor for each axis of the shape {t.shape}, but got {scale_factor}.")
    try:
        interpolation = Interpolation(mode, nearest_mode, coordinate_transformation_mode)
    except popart_exception as error:
        raise ValueError(str(error)) from None
    return apply(lambda x: interpolation.resize(x, list(map(Stretch.by_scale, x.shape, scale_factor))), t=t)
