"""Taking one element from each line of the last axis, as losses and medians do."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import masked
from ipusim.ops.shape import with_rows
from ipusim.types import TensorType, check
from ipusim.value import Value


class PickClass(Op):
    """For each label, that element of the last axis; 0 where the label is out of range."""

    exact = True

    def infer(self, x: TensorType, labels: TensorType) -> TensorType:
        check(labels.dtype.kind in "iu", f"Labels must be integers, but they are {labels.dtype.name}.")
        check(x.rank and x.shape[-1], f"The last axis of {x} must hold at least one class.")
        check(
            labels.shape == x.shape[:-1],
            f"The label tensor must have shape {list(x.shape[:-1])}, that of the probabilities without their last "
            f"axis, but it has shape {list(labels.shape)}.",
        )
        return x.with_shape(labels.shape)

    def run(self, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        labels = with_rows(labels, max(len(x), len(labels)))
        positions, valid = class_positions(labels, x.shape[-1])
        # If all replicas share one row, wrapping maps every position into that row.
        return masked(x.reshape(-1).take(positions if len(x) == len(labels) else positions % x.size), valid)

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
        positions, valid = class_positions(with_rows(labels, rows), self.classes)
        result = np.zeros((rows, *x.shape[1:], self.classes), x.dtype)
        result.reshape(-1)[positions] = masked(x, valid)
        return result

    def grad(self, dy: Value, x: Value, labels: Value, y: Value) -> tuple[Value, None]:
        return PickClass()(dy, labels), None


def class_positions(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's position in the flattened tensor, and whether it is in range. If not, class 0 is used."""
    valid = (labels >= 0) & (labels < classes)
    starts = np.arange(labels.size).reshape(labels.shape) * classes
    return starts + (labels * valid).astype(np.intp), valid
