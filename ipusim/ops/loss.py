"""Losses."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ipusim.op import Composite, Op
from ipusim.ops.arithmetic import scale
from ipusim.ops.elementwise import Abs, Equal, Log, Maximum, where, widened
from ipusim.ops.logic import Not
from ipusim.ops.picking import PickClass, PlaceClass, class_positions
from ipusim.ops.ranges import labels_in_range
from ipusim.ops.reduction import ReduceMean, reduce
from ipusim.ops.shape import broadcast_to, reduce_sum, with_rows
from ipusim.types import FLOAT16, INT32, TensorType, check_float
from ipusim.value import Value

Reduction = Literal["sum", "mean", "none"]

_SMALLEST_HALF = 6.104e-5


class NegativeLogLikelihood(Composite):
    """The loss of each label. As in PopART, the value and the gradient have different lower limits on a probability."""

    def expand(self, probabilities: Value, labels: Value) -> Value:
        return -Log()(_floored_likelihood(probabilities, labels, 1e-7))

    def grad(self, dy: Value, probabilities: Value, labels: Value, y: Value) -> tuple[Value, None]:
        return NegativeLogLikelihoodGrad()(dy, probabilities, labels), None


class FusedNegativeLogLikelihood(NegativeLogLikelihood):
    """The loss that PopART computes together with a softmax's gradient. It adds 1e-7 rather than flooring."""

    def expand(self, probabilities: Value, labels: Value) -> Value:
        return -Log()(PickClass()(probabilities, labels) + 1e-7)


class NegativeLogLikelihoodGrad(Composite):
    """The gradient of the probabilities, given that of each label's loss."""

    def expand(self, dy: Value, probabilities: Value, labels: Value) -> Value:
        slope = -dy / _floored_likelihood(probabilities, labels, 1e-10)
        return PlaceClass(probabilities.shape[-1])(slope, labels)


class SoftmaxLossGrad(Op):
    """The gradient of the logits, given that of each label's loss: `dy * (probabilities - one_hot(labels))`."""

    def infer(self, dy: TensorType, probabilities: TensorType, labels: TensorType) -> TensorType:
        return probabilities

    def run(self, dy: np.ndarray, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows = max(len(dy), len(probabilities), len(labels))
        dx = with_rows(probabilities, rows).copy()
        positions, valid = class_positions(with_rows(labels, rows), dx.shape[-1])
        dx.reshape(-1)[positions] -= valid
        dx *= dy[..., None]
        return dx


def reduce_loss(losses: Value, reduction: Reduction) -> Value:
    """Return the sum of all the losses, their mean, or with "none" the losses themselves."""
    if reduction == "none":
        return losses
    return reduce(ReduceMean, losses) if reduction == "mean" else reduce_sum(losses)


def l1_loss(x: Value, factor: float, reduction: Reduction) -> Value:
    """Return `factor` times the reduced absolute values of `x`."""
    return scale(reduce_loss(Abs()(widened(x)), reduction), factor).astype(x.dtype)


def nll_loss(
    x: Value,
    labels: Value,
    reduction: Reduction,
    ignore_index: int | None = None,
    log_probabilities: bool = False,
    class_weights: Value | None = None,
    fused: bool = False,
) -> Value:
    """The negative log likelihood of `labels` under the probabilities `x`, whose last axis holds the classes.

    A mean divides by the total weight of the labels that are not ignored, and is 0 if there are none.
    `fused` chooses `FusedNegativeLogLikelihood`.
    """
    check_float(x.type)
    labels = labels_in_range(labels, x, ignore_index)
    likelihood = FusedNegativeLogLikelihood() if fused else NegativeLogLikelihood()
    losses = -PickClass()(x, labels) if log_probabilities else likelihood(x, labels)
    if ignore_index is None and class_weights is None:
        return reduce_loss(losses, reduction)
    losses = _without_ignored(widened(losses), labels, ignore_index)
    weights = broadcast_to(losses.lift(1), labels.shape)
    if class_weights is not None:
        weights = PickClass()(broadcast_to(widened(class_weights), x.shape), labels)
        losses = losses * weights
    if reduction != "mean":
        return reduce_loss(losses, reduction).astype(x.dtype)
    return (reduce_sum(losses) / _total_weight(weights, labels, ignore_index)).astype(x.dtype)


def nll_softmax_gradient(
    dloss: Value, probabilities: Value, labels: Value, reduction: Reduction, ignore_index: int | None = None
) -> Value:
    """The gradient of `nll_loss` with respect to the logits behind `probabilities`."""
    labels = labels_in_range(labels, probabilities, ignore_index)
    dy = broadcast_to(widened(dloss.reshape(()) if dloss.type.size == 1 else dloss), labels.shape)
    if reduction == "mean":
        dy = dy / _total_weight(broadcast_to(dy.lift(1), labels.shape), labels, ignore_index)
    return SoftmaxLossGrad()(_without_ignored(dy, labels, ignore_index), probabilities, labels)


def _floored_likelihood(probabilities: Value, labels: Value, float32_floor: float) -> Value:
    picked = PickClass()(probabilities, labels)
    return Maximum()(picked, picked.lift(_SMALLEST_HALF if picked.dtype == FLOAT16 else float32_floor))


def _without_ignored(x: Value, labels: Value, ignore_index: int | None) -> Value:
    if ignore_index is None:
        return x
    signed = labels.astype(INT32)  # Unsigned labels spell -1 as the largest uint32.
    ignored = ignore_index - 2**32 if 2**31 <= ignore_index < 2**32 else ignore_index
    return where(Not()(Equal()(signed, signed.lift(ignored))), x, 0)


def _total_weight(weights: Value, labels: Value, ignore_index: int | None) -> Value:
    total = reduce_sum(_without_ignored(weights, labels, ignore_index))
    return where(Equal()(total, total.lift(0)), 1, total)
