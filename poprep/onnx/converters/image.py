"""Ops that resize and sample images."""

from __future__ import annotations

import numpy as np

from ipusim.ops.resize import Interpolation, Stretch
from ipusim.ops.sampling import fold_patches, grid_sample
from ipusim.types import Shape, check
from ipusim.value import Value
from poprep.onnx.converters.convolution import sliding
from poprep.onnx.operands import distinct_axes, integers
from poprep.onnx.registry import OnnxNode, converts

_WHOLE = 0.0, 1.0
_ASPECT_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


@converts("Upsample")
def upsample(node: OnnxNode, x: Value, scales: Value | None = None) -> Value:
    """Also Resize in opset 10. PopART lets that take opset 11's `nearest_mode`, and then its coordinates too."""
    factors = _numbers(node, scales) or node["scales"]
    check(len(factors) == x.rank, f"Expected a scale for each axis of {x.type}, but got {list(factors)}.")
    coordinates = node.get("coordinate_transformation_mode", "half_pixel" if node.get("nearest_mode") else "asymmetric")
    mode = node.get("mode", "nearest").removeprefix("bi")
    interpolation = Interpolation(mode, node.get("nearest_mode", "floor"), coordinates)
    return interpolation.resize(x, list(map(Stretch.by_scale, x.shape, factors)))


@converts("Resize")
def resize(node: OnnxNode, x: Value, *operands: Value | None) -> Value:
    if node.opset < 11:
        return upsample(node, x, *operands)
    interpolation = Interpolation(
        node.get("mode", "nearest"),
        node.get("nearest_mode", "round_prefer_floor"),
        node.get("coordinate_transformation_mode", "half_pixel"),
        node.get("cubic_coeff_a", -0.75),
        bool(node.get("exclude_outside", 0)),
        node.get("extrapolation_value", 0.0),
        bool(node.get("antialias", 0)),
        whole_lengths=node.opset > 11,
    )
    axes = distinct_axes(node.get("axes") or range(x.rank), x.rank)
    changed = dict(zip(axes, _stretches(node, tuple(x.shape[axis] for axis in axes), *operands)))
    return interpolation.resize(x, [changed.get(axis, Stretch(n, n, n)) for axis, n in enumerate(x.shape)])


@converts("GridSample")
def sample(node: OnnxNode, x: Value, grid: Value) -> Value:
    mode = node.get("mode", "linear").removeprefix("bi")
    return grid_sample(x, grid, mode, node.get("padding_mode", "zeros"), bool(node.get("align_corners")))


@converts("Col2Im")
def columns_to_image(node: OnnxNode, columns: Value, size: Value, kernel: Value) -> Value:
    return fold_patches(columns, integers(node, size), integers(node, kernel), sliding(node))


def _stretches(
    node: OnnxNode, shape: Shape, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None
) -> list[Stretch]:
    factors, counts = _numbers(node, scales), integers(node, sizes)
    check(
        not (factors and counts),
        "Resize op has inputs for `sizes` and `scales`. Only one of these tensors should be present. If `sizes` is "
        "needed, please pass an empty string as the name of `scales` in the input list ( resize([X, roi, '', sizes]) "
        "). If the proto is not generated from the PopART Builder, please confirm that only one of the two tensors "
        "shall have data.",
    )
    given = factors or list(counts)
    check(len(given) == len(shape), f"Resize needs a scale or a size for each of {len(shape)} axes, but got {given}.")
    bounds = _numbers(node, roi)
    regions = [_WHOLE] * len(shape)
    if bounds and node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        check(len(bounds) == 2 * len(shape), f"The roi needs a start and an end for {len(shape)} axes, not {bounds}.")
        regions = list(zip(bounds, bounds[len(shape) :]))
    if factors:
        return list(map(Stretch.by_scale, shape, factors, regions))
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    check(policy in _ASPECT_POLICIES, f"Unknown aspect ratio policy '{policy}'. Use one of {list(_ASPECT_POLICIES)}.")
    if choose := _ASPECT_POLICIES[policy]:
        scale = choose(count / length for count, length in zip(counts, shape))
        return [Stretch(n, int(n * scale + 0.5), n * scale, region) for n, region in zip(shape, regions)]
    return list(map(Stretch, shape, counts, counts, regions))


def _numbers(node: OnnxNode, x: Value | None) -> list[float]:
    return node.static(x).astype(np.float64).ravel().tolist() if x and x.type.size else []
