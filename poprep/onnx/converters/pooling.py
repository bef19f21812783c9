"""Pooling."""

from __future__ import annotations

import math

from ipusim.ops.arithmetic import power
from ipusim.ops.elementwise import Abs, widened
from ipusim.ops.gather import Scatter
from ipusim.ops.pooling import average_pool, global_average_pool, max_pool, max_pool_indices, sum_pool
from ipusim.ops.ranges import in_range
from ipusim.ops.reduction import ReduceMax, reduce
from ipusim.ops.roi_align import RoiAlign, RoiAlignMax
from ipusim.ops.shape import reduce_sum
from ipusim.ops.windows import Sliding, spatial_shape
from ipusim.types import FLOAT32, Shape, check
from ipusim.value import Value, full
from poprep.onnx.converters.convolution import sliding
from poprep.onnx.limits import check_popart_limit
from poprep.onnx.operands import integers
from poprep.onnx.registry import OnnxNode, converts

_ROI_MODES = {"avg": RoiAlign, "max": RoiAlignMax}
_ROI_COORDINATES = ("half_pixel", "output_half_pixel")


@converts("MaxPool")
def maximum(node: OnnxNode, x: Value) -> list[Value]:
    undilated = all(dilation == 1 for dilation in node.get("dilations", ()))
    check_popart_limit(node, undilated, "Dilations of value other than 1 are currently not supported.")
    images = x.astype(FLOAT32) if x.dtype.name in ("int8", "uint8") else x
    y = max_pool(images, *_window(node))
    if node.output_count == 1:
        return [y.astype(x.dtype)]
    return [y.astype(x.dtype), max_pool_indices(images, y, *_window(node), bool(node.get("storage_order")))]


@converts("MaxUnpool")
def unpool(node: OnnxNode, x: Value, indices: Value, shape: Value | None = None) -> Value:
    size = spatial_shape(x)
    check(indices.shape == x.shape, f"The indices, {indices.type}, must have the shape of the values, {x.type}.")
    kernel, strides, _, pads = sliding(node).checked(node["kernel_shape"], len(size))
    axes = zip(size, kernel, strides, pads, pads[len(size) :])
    result = integers(node, shape) or (
        *x.shape[:2],
        *((n - 1) * s + k - before - after for n, k, s, before, after in axes),
    )
    flat = (x.type.size,)
    places = in_range(indices.reshape(flat), math.prod(result))
    return Scatter(0)(full([math.prod(result)], x.dtype, 0), places, x.reshape(flat)).reshape(result)


@converts("AveragePool")
def average(node: OnnxNode, x: Value) -> Value:
    count_padding = bool(node.get("count_include_pad"))
    check_popart_limit(node, not count_padding, "`count_include_pad` is not supported: pad the input first.")
    return average_pool(x, *_window(node), count_padding=count_padding)


@converts("LpPool", "GlobalLpPool")
def norm(node: OnnxNode, x: Value) -> Value:
    order = node.get("p", 2)
    check(order > 0, f"The order p of the norm must be positive, but it is {order}.")
    powers = power(Abs()(widened(x)), order)
    total = sum_pool(powers, *_window(node)) if node.op_type == "LpPool" else reduce_sum(powers, _spatial_axes(x), True)
    return power(total, 1 / order).astype(x.dtype)


@converts("GlobalAveragePool")
def global_average(node: OnnxNode, x: Value) -> Value:
    return global_average_pool(x)


@converts("GlobalMaxPool")
def global_maximum(node: OnnxNode, x: Value) -> Value:
    return reduce(ReduceMax, x, _spatial_axes(x), keepdims=True)


@converts("RoiAlign")
def roi_align(node: OnnxNode, x: Value, rois: Value, images: Value) -> Value:
    mode = node.get("mode", "avg")
    check(mode in _ROI_MODES, f"Unknown RoiAlign mode '{mode}'. Use {' or '.join(_ROI_MODES)}.")
    coordinates = node.get("coordinate_transformation_mode", _ROI_COORDINATES[node.opset < 16])
    check(coordinates in _ROI_COORDINATES, f"Unknown coordinates '{coordinates}'. Use {' or '.join(_ROI_COORDINATES)}.")
    size = (node.get("output_height", 1), node.get("output_width", 1))
    op = _ROI_MODES[mode](
        size, node.get("spatial_scale", 1), node.get("sampling_ratio", 0), coordinates == "half_pixel"
    )
    return op(x, rois, images)


def _window(node: OnnxNode) -> tuple[Shape, Sliding, bool]:
    return node["kernel_shape"], sliding(node), bool(node.get("ceil_mode"))


def _spatial_axes(x: Value) -> Shape:
    return tuple(range(2, 2 + len(spatial_shape(x))))
