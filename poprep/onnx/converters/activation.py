"""Activation functions and the softmax family."""

from __future__ import annotations

import math

from ipusim.ops import activation
from ipusim.ops.gelu import Erf, Gelu, GeluErf
from ipusim.ops.picking import PlaceClass
from ipusim.ops.reduction import ArgMax
from ipusim.ops.shape import Transpose
from ipusim.ops.softmax import LogSoftmax, Softmax
from ipusim.types import FLOAT32, broadcast_shape, check
from ipusim.value import Value, full
from poprep.onnx.converters.elementwise import from_axis, same_name
from poprep.onnx.registry import GRAPHCORE, Converter, OnnxNode, converts, normalise_axis

converts("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")(same_name)
converts("Gelu", "GeluErf", "Swish", domain=GRAPHCORE)(same_name)

_PLAIN: dict[str, Converter] = {
    "Elu": lambda node, x: activation.Elu(node.get("alpha", 1.0))(x),
    "HardSigmoid": lambda node, x: activation.hard_sigmoid(x, node.get("alpha", 0.2), node.get("beta", 0.5)),
    "HardSwish": lambda node, x: activation.hard_swish(x),
    "LeakyRelu": lambda node, x: activation.LeakyRelu(node.get("alpha", 0.01))(x),
    "Mish": lambda node, x: activation.mish(x),
    "Shrink": lambda node, x: activation.shrink(x, node.get("lambd", 0.5), node.get("bias", 0.0)),
    "ThresholdedRelu": lambda node, x: activation.thresholded_relu(x, node.get("alpha", 1.0)),
}
for _op_type, _converter in _PLAIN.items():
    converts(_op_type)(_converter)


@converts("Gelu")
def gelu(node: OnnxNode, x: Value) -> Value:
    form = node.get("approximate", "none")
    check(form in ("none", "tanh"), f"The attribute 'approximate' must be none or tanh, but it is '{form}'.")
    return (Gelu() if form == "tanh" else GeluErf())(x)


@converts("Erf")
def erf(node: OnnxNode, x: Value) -> Value:
    """ONNX allows integers here, and their results are truncated."""
    return Erf()(x.astype(FLOAT32) if x.dtype.kind in "iu" else x).astype(x.dtype)


@converts("PRelu")
def prelu(node: OnnxNode, x: Value, slope: Value) -> Value:
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = from_axis(slope, 1, x)  # One slope for each channel.
    check(broadcast_shape(x.shape, slope.shape) == x.shape, f"The slope, {slope.type}, must broadcast to {x.type}.")
    return activation.prelu(x, slope)


@converts("Selu")
def selu(node: OnnxNode, x: Value) -> Value:
    return activation.Elu(node.get("alpha", 1.6732632423543772), gain=node.get("gamma", 1.0507009873554805))(x)


@converts("Celu")
def celu(node: OnnxNode, x: Value) -> Value:
    alpha = node.get("alpha", 1.0)
    check(alpha, "Celu divides by its alpha, which therefore cannot be 0.")
    return activation.Elu(alpha, width=alpha)(x)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode, x: Value) -> Value:
    def along(lines: Value, axis: int) -> Value:
        if node.op_type == "Hardmax":
            return _hardmax(lines, axis)
        return (Softmax if node.op_type == "Softmax" else LogSoftmax)(axis)(lines)

    if node.opset >= 13:
        return along(x, normalise_axis(node.get("axis", -1), x.rank))
    # Older opsets see a matrix, whose lines hold all the axes from `axis` on. That may be none of them.
    axis = node.get("axis", 1)
    axis = axis if axis == x.rank else normalise_axis(axis, x.rank)
    return along(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:]))), axis).reshape(x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    best = ArgMax(axis)(x)
    classes_last = PlaceClass(x.shape[axis])(full(best.shape, x.dtype, 1), best)
    return Transpose((*range(axis), best.rank, *range(axis, best.rank)))(classes_last)
