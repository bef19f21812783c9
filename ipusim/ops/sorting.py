"""Ops that order values. NaN counts as the largest value, and equal values keep their order."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.ops.indexing import scatter_elements
from ipusim.types import INT32, TensorType, check, check_axis, check_same_dtype
from ipusim.value import Value, zeros_like


class TopK(Op):
    """The first `k` values along `axis` once sorted, and their indices. With all of them, it is a sort."""

    k: int
    axis: int
    largest: bool = True
    exact = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        check_axis(self.axis, x)
        length = x.shape[self.axis]
        check(0 <= self.k <= length, f"Cannot take the top {self.k} of the {length} values along axis {self.axis}.")
        values = x.with_shape((*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :]))
        return values, values.with_dtype(INT32)

    def run(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        axis = self.axis + 1
        order = np.moveaxis(self._leaders(np.moveaxis(x, axis, -1)), -1, axis)
        return np.take_along_axis(x, order, axis), order

    def grad(self, dy: tuple[Value, None], x: Value, values: Value, indices: Value) -> Value:
        return scatter_elements(zeros_like(x), indices, dy[0], self.axis)

    def _leaders(self, x: np.ndarray) -> np.ndarray:
        if 0 < 4 * self.k <= x.shape[-1]:
            # Selecting is linear, and leaves few values to sort. A tie or a NaN at the cut needs the full sort.
            rank = x.shape[-1] - self.k if self.largest else self.k - 1
            cut = np.partition(x, rank)[..., rank, None]
            kept = ~(x < cut) if self.largest else x <= cut
            if (np.count_nonzero(kept, -1) == self.k).all():
                candidates = np.flatnonzero(kept).reshape(*x.shape[:-1], self.k) % x.shape[-1]
                return np.take_along_axis(candidates, self._order(np.take_along_axis(x, candidates, -1)), -1)
        return self._order(x)[..., : self.k]

    def _order(self, x: np.ndarray) -> np.ndarray:
        if self.largest:  # Reversing twice keeps ties in order. Negating would fail on unsigned integers and NaN.
            return x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]
        return np.argsort(x, stable=True)


class Bucketize(Op):
    """For each value, how many of the increasing boundaries lie below it (or are equal to it, if `right`)."""

    right: bool = False
    differentiable = False

    def infer(self, x: TensorType, boundaries: TensorType) -> TensorType:
        check_same_dtype(x, boundaries)
        check(boundaries.rank == 1, f"The boundaries must be a vector, but they are {boundaries}.")
        return TensorType(x.shape, INT32)

    def run_row(self, x: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
        # `np.searchsorted` starts each search from the last, so on unsorted boundaries a value's bucket would depend
        # on its neighbours. A plain bisection gives PyTorch's answer there too.
        low, high = np.zeros(x.shape, np.intp), np.full(x.shape, len(boundaries))
        for _ in range(len(boundaries).bit_length()):
            middle = (low + high) >> 1
            boundary = boundaries.take(middle, mode="clip")
            below = (x < boundary if self.right else x <= boundary) | (low == high)
            low, high = np.where(below, low, middle + 1), np.where(below, middle, high)
        return low
