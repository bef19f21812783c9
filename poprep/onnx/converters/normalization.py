"""Normalisation."""

from __future__ import annotations

import math
from typing import cast

from ipusim.graph import Tensor
from ipusim.ops.elementwise import Sqrt, where, widened
from ipusim.ops.normalization import (
    FrozenBatchNorm,
    batch_norm,
    batch_norm_inference,
    group_norm,
    layer_norm,
    local_response_norm,
)
from ipusim.ops.padding import pad
from ipusim.ops.reduction import ReduceL1, ReduceL2, reduce
from ipusim.ops.shape import Detach, Identity, Reshape, broadcast_to
from ipusim.types import check, check_float, check_same_dtype
from ipusim.value import Value, zeros_like
from poprep.compiler.layers import moved, unbiased
from poprep.onnx.limits import check_popart_limit, follows_popart
from poprep.onnx.marks import UNBIASED_VARIANCE
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts, normalise_axis
from poprep.onnx.spelling import shape_text


@converts("BatchNormalization")
@converts("BatchNormalization", domain=GRAPHCORE)
def batch_normalization(node: OnnxNode, x: Value, scale: Value, bias: Value, mean: Value, var: Value) -> list[Value]:
    """With more than one output it uses the batch's statistics, and moves `mean` and `var` towards them in place."""
    check(x.rank >= 2, f"batch norm requires an input [batch, channels, ...], but got {x.type}.")
    check_popart_limit(node, x.rank > 2, f"batch norm requires a rank > 2, but got {x.type}. Add an axis of length 1.")
    shape = x.shape[1:2] if node.get("spatial", 1) else x.shape[1:]
    for name, given in {"scale": scale, "B": bias, "mean": mean, "var": var}.items():
        check(
            given.shape == shape,
            f"batch norm expected shape of {name} to be {shape_text(shape)}, but got {given.type}.",
        )
    flat = (math.prod(shape),)
    data = x.reshape((x.shape[0], *flat, *x.shape[1 + len(shape) :]))
    scale, bias = scale.reshape(flat), bias.reshape(flat)
    if not (node.get("training_mode", node.output_count > 1) or node.marks.get(UNBIASED_VARIANCE)):
        fixed_mean, fixed_var = (Detach()(statistic).reshape(flat) for statistic in (mean, var))
        y = batch_norm_inference(data, scale, bias, fixed_mean, fixed_var, _epsilon(node)).reshape(x.shape)
        return [FrozenBatchNorm()(y) if follows_popart(node) else y]
    y, *statistics = batch_norm(data, scale.astype(x.dtype), bias.astype(x.dtype), _epsilon(node))
    batch_mean, batch_var = (Detach()(statistic).reshape(shape) for statistic in statistics)
    if node.proto.domain == GRAPHCORE or node.marks.get(UNBIASED_VARIANCE):
        batch_var = unbiased(batch_var, x)
    running_mean, running_var = _move_towards(node, mean, batch_mean), _move_towards(node, var, batch_var)
    return [y.reshape(x.shape), running_mean, running_var, batch_mean.astype(mean.dtype), batch_var.astype(var.dtype)]


@converts("InstanceNormalization")
def instance_normalization(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    check(x.rank > 2, f"Instance norm requires an input [batch, channels, *space], but got {x.type}.")
    return group_norm(x, scale, bias, x.shape[1], _epsilon(node))[0]


@converts("GroupNormalization", domain=GRAPHCORE)
def graphcore_group_normalization(node: OnnxNode, x: Value, scale: Value, bias: Value) -> list[Value]:
    strided = node.importer.settings.strided_group_norm
    y, mean, variance = group_norm(x, scale, bias, node["num_groups"], _epsilon(node), strided)
    return [y, mean.astype(x.dtype), _inverse_deviation(node, variance).astype(x.dtype)]


@converts("GroupNormalization")
def group_normalization(node: OnnxNode, x: Value, *parameters: Value) -> Value:
    groups = node["num_groups"]

    def per_channel(p: Value) -> Value:  # Before opset 21 there is one scale and bias for each group.
        if x.rank < 2 or p.shape != (groups,) or x.shape[1] % groups:
            return p
        return broadcast_to(p.reshape((groups, 1)), (groups, x.shape[1] // groups)).reshape(x.shape[1:2])

    scale, bias = map(per_channel, parameters)
    return group_norm(x, scale, bias, groups, _epsilon(node))[0]


@converts("LayerNormalization")
def layer_normalization(node: OnnxNode, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis = normalise_axis(node.get("axis", -1), x.rank)
    y, mean, variance = layer_norm(x, scale, bias or zeros_like(scale), axis, _epsilon(node))
    return [y, mean, _inverse_deviation(node, variance)] if node.output_count > 1 else [y]


@converts("LpNormalization")
def unit_length(node: OnnxNode, x: Value) -> Value:
    """A line of zeros stays zero."""
    order, wide = node.get("p", 2), widened(x)
    check(order in (1, 2), f"The order p of the norm must be 1 or 2, but it is {order}.")
    norm = reduce(ReduceL1 if order == 1 else ReduceL2, wide, (normalise_axis(node.get("axis", -1), x.rank),), True)
    return (wide / where(norm > 0, norm, 1)).astype(x.dtype)


@converts("LRN")
def lrn(node: OnnxNode, x: Value) -> Value:
    return local_response_norm(x, node["size"], node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1))


@converts("NormalizeImage", domain=GRAPHCORE)
def normalize_image(node: OnnxNode, image: Value, offsets: Value, scales: Value) -> Value:
    """`(image * scale - offsets) * scales` on three channels, which come last, and a fourth of zeros."""
    check_float(offsets.type)
    check_same_dtype(offsets.type, scales.type)
    check(
        image.shape[-1:] == offsets.shape == scales.shape == (3,),
        f"Expected an image with 3 channels last, 3 offsets and 3 scales, but got {image.type}, {offsets.type} and "
        f"{scales.type}.",
    )
    wide = widened(offsets)
    y = (image.astype(wide.dtype) * node.get("scale", 1) - wide) * widened(scales)
    return pad(y.astype(offsets.dtype), [(0, 0)] * (image.rank - 1) + [(0, 1)])


def _epsilon(node: OnnxNode) -> float:
    return node.get("epsilon", 1e-5)


def _inverse_deviation(node: OnnxNode, variance: Value) -> Value:
    return 1 / Sqrt()(variance + _epsilon(node))


def _move_towards(node: OnnxNode, running: Value, batch: Value) -> Value:
    momentum = node.get("momentum", 0.9)
    new = moved(Detach()(running), batch, momentum, 1 - momentum)
    if variable := _variable_behind(running):
        node.importer.overwrite(variable, new.reshape(variable.shape))
    return new


def _variable_behind(value: Value) -> Tensor | None:
    """Find the variable behind copies and reshapes: exporters detach running statistics, but expect them to move."""
    tensor = cast(Tensor, value)
    if tensor.producer and isinstance(tensor.producer.op, Identity | Reshape):
        return _variable_behind(tensor.producer.inputs[0])
    return tensor if tensor.variable else None
