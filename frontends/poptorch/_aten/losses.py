"""The losses that poprep has ops for. PyTorch's decompositions give the others."""

from __future__ import annotations

from typing import Any

from ipusim.ops.arithmetic import Log1p, clip
from ipusim.ops.ctc import CtcLoss
from ipusim.ops.elementwise import Log, Maximum, widened
from ipusim.ops.loss import Reduction, nll_loss, reduce_loss
from ipusim.ops.shape import move_axis
from ipusim.value import Value
from poptorch._aten.registry import Call, converts
from poptorch._aten.slopes import with_slopes

_REDUCTIONS: tuple[Reduction, ...] = ("none", "mean", "sum")


@converts("nll_loss_forward nll_loss2d_forward")
def _likelihood(c: Call, x: Value, labels: Value, weights: Value | None, reduction: int, ignore_index: int) -> Value:
    x = move_axis(x, 1, x.rank - 1) if x.rank > 2 else x
    labels = labels.reshape(x.shape[:-1]).astype("int32")
    return nll_loss(x, labels, _REDUCTIONS[reduction], ignore_index, True, weights)


@converts("mse_loss")
def _squared_error(c: Call, x: Value, target: Value, reduction: int = 1) -> Value:
    error = widened(c.cast(x)) - widened(c.cast(target))
    return reduce_loss(error * error, _REDUCTIONS[reduction])


@converts("binary_cross_entropy")
def _binary_cross_entropy(c: Call, x: Value, target: Value, weights: Value | None = None, reduction: int = 1) -> Value:
    """PyTorch's limits keep the loss and its gradient finite at the probabilities 0 and 1."""
    x, target = widened(x), widened(c.cast(target)).reshape(x.shape)
    if_true, if_false = clip(Log()(x), -100), clip(Log1p()(-x), -100)
    losses = (target - 1) * if_false - target * if_true
    if c.needs_gradient:
        losses = with_slopes(losses, (x, (x - target) / clip((1 - x) * x, 1e-12)), (target, if_false - if_true))
    return reduce_loss(losses if weights is None else losses * weights.astype(x.dtype), _REDUCTIONS[reduction])


def ctc_loss(
    x: Value, targets: Value, lengths: Value, target_lengths: Value, blank: int, reduction: Any, zero_infinity: bool
) -> Value:
    """The loss of padded targets. A mean first divides each sequence's by the length of its target."""
    losses = CtcLoss(blank, zero_infinity)(widened(x), targets, lengths, target_lengths)
    if reduction == "mean":
        losses = losses / Maximum()(target_lengths.astype(losses.dtype), losses.lift(1))
    return reduce_loss(losses, reduction).astype(x.dtype)
