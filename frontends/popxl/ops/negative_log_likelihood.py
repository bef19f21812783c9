"""The negative log likelihood loss. The last axis holds the classes, and `labels` has an element for each row."""

from __future__ import annotations

from typing import get_args

from ipusim.ops import loss
from ipusim.value import Value
from popxl import dtypes
from popxl.building import apply, as_tensor, flattened_to
from popxl.tensor import Tensor

REDUCTION_TYPE = loss.Reduction


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """Reduce `-log(p)` over the labels' probabilities, or `-p` with `log_prob`. `ignore_index` leaves labels out."""
    _check_reduction(reduction)

    def rule(x: Value, y: Value) -> Value:
        value = loss.nll_loss(x, flattened_to(y, x.shape[:-1]), reduction, ignore_index, log_prob)
        return value.reshape(y.shape) if reduction == "none" else value

    return apply(rule, probs=probs, labels=labels)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the loss, and `loss_grad` times its gradient with respect to the logits whose softmax is `probs`.

    Each label's loss is `-log(p + 1e-7)`. `labels` may have any shape with one element for each row of `probs`.
    """
    _check_reduction(reduction)

    def rule(x: Value, y: Value, dloss: Value) -> tuple[Value, Value]:
        y_rows, dloss = flattened_to(y, x.shape[:-1]), flattened_to(dloss, x.shape[:-1])
        value = loss.nll_loss(x, y_rows, reduction, ignore_index, fused=True)
        gradient = loss.nll_softmax_gradient(dloss, x, y_rows, reduction, ignore_index)
        return value.reshape(y.shape) if reduction == "none" else value, gradient

    return apply(rule, probs=probs, labels=labels, loss_grad=as_tensor(loss_grad, dtypes.float32))


def _check_reduction(reduction: str) -> None:
    if reduction not in get_args(REDUCTION_TYPE):
        raise ValueError(f"reduction must be one of {', '.join(get_args(REDUCTION_TYPE))}, but got {reduction!r}.")
