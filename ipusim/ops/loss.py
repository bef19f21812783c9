"""Losses."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import Elementwise, Equal, Maximum, where
from ipusim.ops.shape import reduce_sum, with_rows
from ipusim.types import FLOAT16, FLOAT32, TensorType, check, check_float
from ipusim.value import Value

Reduction = Literal["sum", "mean", "none"]

_SMALLEST_HALF = 6.104e-5


class PickClass(Op):
    """For each label, that element of the last axis; 0 where the label is out of range."""

    exact = True

    def infer(self, x: TensorType, labels: TensorType) -> TensorType:
        check(labels.dtype.kind in "iu", f"Labels must be integers, but they are {labels.dtype.name}.")
        check(
            x.rank and labels.shape == x.shape[:-1],
            f"The label tensor must have shape {list(x.shape[:-1])}, that of the probabilities without their last "
            f"axis, but it has shape {list(labels.shape)}.",
        )
        return x.with_shape(labels.shape)

    def run(self, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        valid = (labels >= 0) & (labels < x.shape[-1])
        picked = np.take_along_axis(x, (labels * valid)[..., None].astype(np.intp), -1)[..., 0]
        return np.where(valid, picked, 0)

    def grad(self, dy: Value, x: Value, labels: Value, y: Value) -> tuple[Value, None]:
        return PlaceClass(x.shape[-1])(dy, labels), None


class PlaceClass(Op):
    """The transpose of `PickClass`: zeros, with each value at its label along a new last axis."""

    classes: int
    exact = True

    def infer(self, x: TensorType, labels: TensorType) -> TensorType:
        return x.with_shape((*x.shape, self.classes))

    def run(self, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows = max(len(x), len(labels))
        valid = (labels >= 0) & (labels < self.classes)
        result = np.zeros((rows, *x.shape[1:], self.classes), x.dtype)
        positions = with_rows((labels * valid)[..., None].astype(np.intp), rows)
        np.put_along_axis(result, positions, np.where(valid, x, 0)[..., None], -1)
        return result

    def grad(self, dy: Value, x: Value, labels: Value, y: Value) -> tuple[Value, None]:
        return PickClass()(dy, labels), None


class FlooredLog(Elementwise):
    """PopART's guard against a probability of 0: the value and the gradient each floor it, at different levels."""

    floor: float
    gradient_floor: float

    def compute(self, x: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(x, self.floor))

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy / Maximum()(x, x.lift(self.gradient_floor)),)


def reduce_loss(losses: Value, reduction: Reduction) -> Value:
    if reduction == "none":
        return losses
    total = reduce_sum(losses.astype(FLOAT32) if losses.dtype == FLOAT16 else losses)
    return (total / losses.type.size if reduction == "mean" else total).astype(losses.dtype)


def label_weights(labels: Value, dtype: np.dtype, ignore_index: int) -> Value:
    """1 for each label that counts, and 0 for each that is ignored."""
    signed = labels.astype(np.int64)
    return 1 - Equal()(signed, signed.lift(ignore_index)).astype(dtype)


def nll_loss(
    x: Value, labels: Value, reduction: Reduction, ignore_index: int | None = None, log_probabilities: bool = False
) -> Value:
    """The negative log likelihood of `labels` under the probabilities `x`. A mean leaves ignored labels out."""
    check_float(x.type)
    picked = PickClass()(x, labels)
    if not log_probabilities:
        floors = (_SMALLEST_HALF, _SMALLEST_HALF) if x.dtype == FLOAT16 else (1e-7, 1e-10)
        picked = FlooredLog(*floors)(picked)
    if ignore_index is None:
        return reduce_loss(-picked, reduction)
    weights = label_weights(labels, x.dtype, ignore_index)
    losses = where(weights > 0, -picked, 0)
    if reduction != "mean":
        return reduce_loss(losses, reduction)
    count = reduce_sum(weights)
    return reduce_sum(losses) / Maximum()(count, count.lift(1))
