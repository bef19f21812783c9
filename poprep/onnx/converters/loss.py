"""Softmax and losses."""

from __future__ import annotations

import math

from ipusim.ops.activation import Softmax
from ipusim.ops.elementwise import Abs
from ipusim.ops.loss import Reduction, nll_loss, reduce_loss
from ipusim.value import Value
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts, normalise_axis

_REDUCTIONS: dict[str, Reduction] = {"Sum": "sum", "Mean": "mean", "None": "none"}


@converts("Softmax")
def softmax(node: OnnxNode, x: Value) -> Value:
    if node.opset >= 13:
        return Softmax(normalise_axis(node.get("axis", -1), x.rank))(x)
    axis = normalise_axis(node.get("axis", 1), x.rank)  # Older opsets normalise over all axes from this one on.
    return Softmax(1)(x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))).reshape(x.shape)


@converts("Nll", domain=GRAPHCORE)
def negative_log_likelihood(node: OnnxNode, x: Value, labels: Value) -> Value:
    reduction = _REDUCTIONS[node.get("reduction", "Mean")]
    return nll_loss(x, labels, reduction, node.get("ignoreIndex"), bool(node.get("inputIsLogProbability")))


@converts("IdentityLoss", domain=GRAPHCORE)
def identity_loss(node: OnnxNode, x: Value) -> Value:
    return reduce_loss(x, _REDUCTIONS[node.get("reduction", "Mean")])


@converts("L1", domain=GRAPHCORE)
def l1_loss(node: OnnxNode, x: Value) -> Value:
    return reduce_loss(Abs()(x), _REDUCTIONS[node.get("reduction", "Mean")]) * node["lambda"]
