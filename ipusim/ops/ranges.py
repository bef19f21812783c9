"""Refusing an index or a label that is out of range.

The ops that take indices read zeros and write nothing there, which padding and sharded tables need. So a front end
passes a program's own indices through `in_range` first, unless the program has asked for zeros.
"""

from __future__ import annotations

import numpy as np

from ipusim.errors import RowFault
from ipusim.op import Op
from ipusim.types import Shape, TensorType
from ipusim.value import Value


class CheckRange(Op):
    """The indices themselves, if all are in range. It has no effect, so it is pruned with the ops that read it."""

    lengths: Shape
    """The length of the indexed axis, or of several axes if the indices' last axis holds coordinates."""
    wraps: bool = False
    """A negative index counts from the end."""
    noun: str = "index"
    ignored: int | None = None
    """A value that is allowed although it is out of range."""
    remedy: str = "Correct the indices, or clip them to that range."
    exact = True
    differentiable = False

    def infer(self, indices: TensorType) -> TensorType:
        return indices

    def run(self, indices: np.ndarray) -> np.ndarray:
        if not indices.size or 0 <= indices.min() <= indices.max() < min(self.lengths):
            return indices
        lengths = np.broadcast_to(self.lengths, indices.shape)
        outside = (indices < -lengths * self.wraps) | (indices >= lengths)
        if self.ignored is not None:  # Unsigned labels spell -1 as the largest uint32.
            outside &= indices.astype(np.uint32) != self.ignored % 2**32
        if outside.any():
            place = np.unravel_index(outside.argmax(), outside.shape)
            length = lengths[place]
            raise RowFault(
                f"The {self.noun} {indices[place]} is out of range: it must be from {-length * self.wraps} to "
                f"{length - 1}. {self.remedy}",
                row=int(place[0]),
            )
        return indices


def in_range(
    indices: Value, *lengths: int, wraps: bool = False, ignored: int | None = None, remedy: str = CheckRange.remedy
) -> Value:
    """Return `indices`, checked against the `lengths` of the axes that they index."""
    if not lengths or not _are_integers(indices):
        return indices
    return CheckRange(lengths, wraps, ignored=ignored, remedy=remedy)(indices)


def labels_in_range(labels: Value, scores: Value, ignore_index: int | None) -> Value:
    """Return `labels`, checked against the classes along the last axis of `scores`."""
    if not scores.rank or not _are_integers(labels):
        return labels
    remedy = "Correct the labels, or make this one the loss's ignore index."
    return CheckRange(scores.shape[-1:], noun="label", ignored=ignore_index, remedy=remedy)(labels)


def _are_integers(indices: Value) -> bool:
    """If they are not, the op that reads them refuses them in its own words."""
    return indices.dtype.kind in "iu"
