"""Losses."""

from __future__ import annotations

from ipusim.ops.loss import Reduction, l1_loss, nll_loss, reduce_loss
from ipusim.ops.shape import Transpose
from ipusim.ops.softmax import LogSoftmax
from ipusim.types import check
from ipusim.value import Value
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep.onnx.spelling import shape_text, type_text

_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "mean": "mean", "none": "none"}


@converts("IdentityLoss", domain=GRAPHCORE)
def identity_loss(node: OnnxNode, x: Value) -> Value:
    return reduce_loss(x, reduction_of(node))


@converts("L1", domain=GRAPHCORE)
def l1(node: OnnxNode, x: Value) -> Value:
    return l1_loss(x, node["lambda"], reduction_of(node))


@converts("Nll", domain=GRAPHCORE)
def nll(node: OnnxNode, x: Value, labels: Value) -> Value:
    check(
        labels.shape == x.shape[:-1],
        f"The label tensor ({type_text(labels.type)}) must have shape {shape_text(x.shape[:-1])} to match all but the "
        f"final dimension of the probabilities tensor ({type_text(x.type)}), which holds the classes.",
    )
    return nll_loss(x, labels, reduction_of(node), node.get("ignoreIndex"), bool(node.get("inputIsLogProbability")))


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(node: OnnxNode, x: Value, labels: Value, weights: Value | None = None) -> Value:
    check(x.rank >= 2, f"Expected a batch axis and a class axis, but the input is {x.type}.")
    if weights is not None:
        check(weights.shape == x.shape[1:2], f"Expected a weight for each of {x.shape[1]} classes, not {weights.type}.")
    classes_last = x if x.rank == 2 else Transpose((0, *range(2, x.rank), 1))(x)
    return nll_loss(classes_last, labels, reduction_of(node), node.get("ignore_index"), True, weights)


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy(node: OnnxNode, scores: Value, labels: Value, weights: Value | None = None) -> tuple[Value, Value]:
    log_probabilities = LogSoftmax(1)(scores)
    return negative_log_likelihood(node, log_probabilities, labels, weights), log_probabilities


def reduction_of(node: OnnxNode) -> Reduction:
    """ai.graphcore capitalises these names, and ai.onnx does not."""
    name = node.get("reduction", "mean")
    check(name.lower() in _REDUCTIONS, f"The reduction must be sum, mean or none, but it is '{name}'.")
    return _REDUCTIONS[name.lower()]
