"""Ops that cut and join tensors at positions known when the graph is built."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ipusim import kernels
from ipusim.kernels import can_copy, copies_now
from ipusim.kernels.contraction import copy
from ipusim.op import Composite, Op, as_tuple
from ipusim.ops.shape import with_rows
from ipusim.types import Shape, TensorType, check, check_axis, check_same_dtype
from ipusim.value import Value, zeros_like

Spans = tuple[tuple[int, int, int], ...]
"""For each axis, the `(start, stop, step)` of a Python `range`, as `slice.indices` returns them."""


class Slice(Op):
    spans: Spans
    exact = True

    def infer(self, x: TensorType) -> TensorType:
        check(len(self.spans) == x.rank, f"Expected a range for each of {x.rank} axes, but got {len(self.spans)}.")
        ranges = [range(*span) for span in self.spans]
        for axis, (taken, length) in enumerate(zip(ranges, x.shape)):
            inside = not taken or (0 <= taken[0] < length and 0 <= taken[-1] < length)
            check(inside, f"{taken} lies outside axis {axis}, of length {length}.")
        return x.with_shape(map(len, ranges))

    def run(self, x: np.ndarray) -> np.ndarray:
        view = x[_key(self.spans)]
        stays_a_view = self.spans[1:] == whole_spans(x.shape[2:])  # It cuts the first axis alone.
        return kernels.copied(view) if copies_now(view.shape[1:], x.dtype, 0 if stays_a_view else _line(view)) else view

    def is_compiled(self, x: TensorType) -> bool:
        return can_copy(self.infer(x).shape, x.dtype, _is_strided(self.spans))

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return UpdateSlice(self.spans)(zeros_like(x), dy)

    def write_back(self, new: Value, x: Value) -> Value:
        return UpdateSlice(self.spans)(x, new)


class UpdateSlice(Op):
    """The first input, with a slice of it replaced by the second."""

    spans: Spans
    exact = True
    overwrites = 0
    writes_part = True

    def infer(self, x: TensorType, update: TensorType) -> TensorType:
        check_same_dtype(x, update)
        part = Slice(self.spans).infer(x)
        check(part.shape == update.shape, f"The slice is {part}, but the update is {update}.")
        return x

    def run(self, x: np.ndarray, update: np.ndarray) -> np.ndarray:
        return self.run_in_place(with_rows(x, max(len(x), len(update))).copy(), update)

    def run_in_place(self, x: np.ndarray, update: np.ndarray) -> np.ndarray:
        x[_key(self.spans)] = update
        return x

    def grad(self, dy: Value, x: Value, update: Value, y: Value) -> tuple[Value, Value]:
        return self(dy, zeros_like(update)), Slice(self.spans)(dy)


class Padded(Op, abstract=True):
    """An `UpdateSlice` of a tensor that is filled with one number, which never has to exist. No file holds this op."""

    spans: Spans
    shape: Shape
    value: float
    exact = True

    def run(self, x: np.ndarray) -> np.ndarray:
        result = np.empty((len(x), *self.shape), x.dtype)
        compiled = copies_now(x.shape[1:], x.dtype, _line(part := result[_key(self.spans)]))
        copy(result, self.value, compiled)
        copy(part, x, compiled)
        return result

    def is_compiled(self, x: TensorType) -> bool:
        return can_copy(x.shape, x.dtype, _is_strided(self.spans))


class Concat(Op):
    axis: int
    exact = True

    def infer(self, *xs: TensorType) -> TensorType:
        check(xs, "Expected at least one tensor.")
        check_axis(self.axis, xs[0])
        check_same_dtype(*xs)
        others = {(x.rank, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in xs}
        check(len(others) == 1, f"The inputs must have the same shape apart from axis {self.axis}.")
        _, before, after = others.pop()
        return xs[0].with_shape((*before, sum(x.shape[self.axis] for x in xs), *after))

    def run(self, *xs: np.ndarray) -> np.ndarray:
        rows = max(map(len, xs))
        if not all(copies_now(x.shape[1:], x.dtype, math.prod(x.shape[self.axis + 1 :])) for x in xs):
            return np.concatenate([with_rows(x, rows) for x in xs], self.axis + 1)
        ends = list(itertools.accumulate(x.shape[self.axis + 1] for x in xs))
        result = np.empty((rows, *xs[0].shape[1 : self.axis + 1], ends[-1], *xs[0].shape[self.axis + 2 :]), xs[0].dtype)
        for part, x in zip(np.split(result, ends[:-1], self.axis + 1), xs):
            kernels.assign(part, x)
        return result

    def is_compiled(self, *xs: TensorType) -> bool:
        return all(can_copy(x.shape, x.dtype, math.prod(x.shape[self.axis :]) == 1) for x in xs)

    def grad(self, dy: Value, *xs_and_y: Value) -> list[Value]:
        return self.write_back(dy, *xs_and_y[:-1])

    def write_back(self, new: Value, *xs: Value) -> list[Value]:
        return Split(self.axis, tuple(x.shape[self.axis] for x in xs)).expand(new)


class Split(Composite):
    """One op rather than many slices, so that its gradient is a single concatenation."""

    axis: int
    lengths: Shape

    def expand(self, x: Value) -> list[Value]:
        check_axis(self.axis, x.type)
        total = x.shape[self.axis]
        fits = sum(self.lengths) == total and min(self.lengths, default=-1) >= 0
        check(fits, f"The lengths {list(self.lengths)} must add up to {total}, the length of axis {self.axis}.")
        bounds = itertools.accumulate(self.lengths, initial=0)
        return [trim(x, self.axis, start, stop) for start, stop in itertools.pairwise(bounds)]

    def grad(self, dy: Value | tuple[Value | None, ...], x: Value, *ys: Value) -> Value:
        return Concat(self.axis)(*(d or zeros_like(y) for d, y in zip(as_tuple(dy), ys)))


def whole_spans(shape: Shape) -> Spans:
    """The spans that take every element."""
    return tuple((0, length, 1) for length in shape)


def spans_of(shape: Shape, slices: Mapping[int, slice]) -> Spans:
    """The spans of Python slices along some axes. The other axes are taken whole."""
    return tuple(slices.get(axis, slice(None)).indices(length) for axis, length in enumerate(shape))


def sliced(x: Value, slices: Mapping[int, slice]) -> Value:
    """Apply a Python slice to each of the given axes."""
    spans = spans_of(x.shape, slices)
    return x if spans == whole_spans(x.shape) else Slice(spans)(x)


def corner(x: Value, shape: Shape) -> Value:
    """Return the part of `x` that has `shape` and starts at its first element."""
    return x if shape == x.shape else Slice(whole_spans(shape))(x)


def subsample_slices(strides: Shape, rank: int) -> dict[int, slice]:
    """Every `stride`-th entry of the leading axes."""
    for axis, stride in enumerate(strides):
        check(stride > 0, f"Strides invalid. {stride} stride at index {axis}: every stride must be positive.")
    check(len(strides) <= rank, f"Strides invalid. There are {len(strides)}, but the tensor has {rank} axes.")
    return {axis: slice(None, None, stride) for axis, stride in enumerate(strides)}


def trim(x: Value, axis: int, start: int, stop: int) -> Value:
    """Return `x[start:stop]` along one axis."""
    if (start, stop) == (0, x.shape[axis]):
        return x
    return Slice(tuple((start, stop, 1) if i == axis else (0, length, 1) for i, length in enumerate(x.shape)))(x)


def _is_strided(spans: Spans) -> bool:
    return bool(spans) and (spans[-1][2] != 1 or len(range(*spans[-1])) == 1)


def _line(view: np.ndarray) -> int:
    """The length of a view's lines if they are contiguous, or else 0."""
    return view.shape[-1] * (view.strides[-1] == view.itemsize)


@lru_cache(maxsize=1024)
def _key(spans: Spans) -> tuple[slice, ...]:
    # A range that runs backwards through element 0 stops at -1, which a slice would count from the end.
    slices = (slice(a, b if b >= 0 else None, step) if range(a, b, step) else slice(0) for a, b, step in spans)
    return (slice(None), *slices)
