"""Ops that read and write a tensor at indices known only when the program runs.

There is one way to address: `Gather` reads it, `Scatter` writes it, and `ScatterSum` is the gradient of reading.
The other forms, by element and by coordinates, are rearrangements of it (see `ipusim.ops.indexing`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.kernels import suits_lines
from ipusim.op import Op
from ipusim.ops.elementwise import Equal, where
from ipusim.ops.shape import with_rows
from ipusim.types import Shape, TensorType, check, check_axis, check_same_dtype
from ipusim.value import Value, full, zeros_like

_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
REDUCTIONS = ("none", *_COMBINERS)


class Addressed(Op, abstract=True):
    """Each index picks a slice of a tensor along `axis`. One that is out of range reads zeros and writes nothing.

    The first `batch_dims` axes of the tensor and of the indices are paired: each batch has indices of its own.
    """

    axis: int
    _: KW_ONLY
    batch_dims: int = 0
    wraps: bool = True
    """A negative index counts from the end. Otherwise it is out of range."""

    @property
    def addressing(self) -> dict[str, Any]:
        return {"axis": self.axis, "batch_dims": self.batch_dims, "wraps": self.wraps}

    def picked_type(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axis(self.axis, x)
        check_indices(indices)
        paired = self.batch_dims <= self.axis and x.shape[: self.batch_dims] == indices.shape[: self.batch_dims]
        check(paired, f"{x} and its indices, {indices}, must share {self.batch_dims} axes before axis {self.axis}.")
        check(x.shape[self.axis] or not indices.size, f"Cannot index axis {self.axis} of {x}, which is empty.")
        return x.with_shape(self.picked_shape(x.shape, indices.shape))

    def picked_shape(self, shape: Shape, indices: Shape) -> Shape:
        return (*shape[: self.axis], *indices[self.batch_dims :], *shape[self.axis + 1 :])

    def table(self, x: np.ndarray) -> np.ndarray:
        """View all rows of `x` as one matrix with a line for each slice that an index can pick."""
        return x.reshape(math.prod(x.shape[: self.axis + 2]), math.prod(x.shape[self.axis + 2 :]))

    def lines(self, shape: Shape, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the line of the table that each picked slice is, and which are in range (None if all are)."""
        rows, length = shape[0], shape[self.axis + 1]
        batches, outer = (
            math.prod(shape[1 : self.batch_dims + 1]),
            math.prod(shape[self.batch_dims + 1 : self.axis + 1]),
        )
        count = math.prod(indices.shape[self.batch_dims + 1 :])
        offsets, inside = indices.reshape(len(indices), batches, 1, count).astype(np.intp), None
        if offsets.size and not 0 <= offsets.min() <= offsets.max() < length:
            offsets += (offsets < 0) * (length * self.wraps)
            inside = (offsets >= 0) & (offsets < length)
            offsets *= inside
        lines = np.arange(rows * batches * outer).reshape(rows, batches, outer, 1) * length + offsets
        return lines.ravel(), None if inside is None else np.broadcast_to(inside, lines.shape).ravel()

    def writes(self, shape: Shape, indices: np.ndarray, updates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lines of the table that are written, in order, and a matrix of what is written to them."""
        lines, inside = self.lines(shape, indices)
        values = with_rows(updates, shape[0]).reshape(len(lines), math.prod(shape[self.axis + 2 :]))
        return (lines, values) if inside is None else (lines[inside], values[inside])


class Gather(Addressed):
    exact = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return self.picked_type(x, indices)

    def run(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        shared = len(indices) == 1 and not self.batch_dims
        if shared and indices.size and 0 <= indices.min() <= indices.max() < x.shape[self.axis + 1]:
            return x.take(indices[0], self.axis + 1)
        lines, inside = self.lines(x.shape, indices)
        picked = self.table(x).take(lines, 0)
        if inside is not None:
            picked[~inside] = 0
        return picked.reshape(max(len(x), len(indices)), *self.picked_shape(x.shape[1:], indices.shape[1:]))

    def grad(self, dy: Value, x: Value, indices: Value, y: Value) -> tuple[Value, None]:
        return ScatterSum(shape=x.shape, **self.addressing)(indices, dy), None


class ScatterSum(Addressed):
    """Zeros of `shape`, to which the updates are added in the order of their indices."""

    shape: Shape

    def infer(self, indices: TensorType, updates: TensorType) -> TensorType:
        return Scatter(**self.addressing).infer(updates.with_shape(self.shape), indices, updates)

    def run(self, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        table = np.zeros((max(len(indices), len(updates)), *self.shape), updates.dtype)
        return Scatter(reduction="add", **self.addressing).run_in_place(table, indices, updates)

    def grad(self, dy: Value, indices: Value, updates: Value, y: Value) -> tuple[None, Value]:
        return None, Gather(**self.addressing)(dy, indices)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return inputs[1].size


class Scatter(Addressed):
    """The first input with the updates combined into it, in order. Without a reduction the last update stays."""

    reduction: str = "none"
    overwrites = 0
    writes_part = True

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.reduction not in ("add", "mul")

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        check(self.reduction in REDUCTIONS, f"Unknown reduction '{self.reduction}'. Use one of {REDUCTIONS}.")
        check_same_dtype(x, updates)
        picked = self.picked_type(x, indices)
        check(picked.shape == updates.shape, f"The indices select {picked}, but the updates are {updates}.")
        return x

    def run(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return self.run_in_place(with_rows(x, max(len(x), len(indices), len(updates))).copy(), indices, updates)

    def run_in_place(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        lines, values = self.writes(x.shape, indices, updates)
        if self.reduction == "none":
            self.table(x)[lines] = values
        elif self.reduction == "add" and suits_lines(values.shape, x.dtype, values.shape[1]):  # The bits are the same.
            kernels.add_to_lines(self.table(x), lines, values)
        else:  # `ufunc.at` has a fast loop only for one-dimensional operands.
            width = values.shape[1]
            elements = lines[:, None] * width + np.arange(width)
            _COMBINERS[self.reduction].at(x.reshape(-1), elements.ravel(), values.ravel())
        return x

    def grad(self, dy: Value, x: Value, indices: Value, updates: Value, y: Value) -> tuple[Value, None, Value]:
        def pick(whole: Value) -> Value:
            return Gather(**self.addressing)(whole, indices)

        def count(in_x: Value, in_updates: Value) -> Value:
            return Scatter(reduction="add", **self.addressing)(in_x, indices, in_updates)

        if self.reduction == "none":
            return self(dy, indices, zeros_like(updates)), None, pick(dy)
        if self.reduction == "add":
            return dy, None, pick(dy)
        if self.reduction == "mul":
            # A factor's gradient is the product of the others. Zeros are counted apart, since they cannot divide.
            x_zero, update_zero = (_matches(v, full((), v.dtype, 0)) for v in (x, updates))
            x_safe, update_safe = x + x_zero, updates + update_zero
            product, nulls = dy * self(x_safe, indices, update_safe), count(x_zero, update_zero)
            dx = where(Equal()(nulls, x_zero), product / x_safe, 0)
            return dx, None, where(Equal()(pick(nulls), update_zero), pick(product) / update_safe, 0)
        x_wins, update_wins = _matches(x, y), _matches(updates, pick(y))
        share = dy / count(x_wins, update_wins)  # Ties divide the gradient equally.
        return share * x_wins, None, pick(share) * update_wins

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 0 if self.reduction == "none" else inputs[2].size


def check_indices(indices: TensorType) -> None:
    check(indices.dtype.kind in "iu", f"Indices must be integers, but they are {indices.dtype.name}. Cast them first.")


def _matches(a: Value, b: Value) -> Value:
    return Equal()(a, b).astype(a.dtype)
