"""Ops that change a tensor's shape or identity, not its values."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from ipusim import kernels
from ipusim.kernels import SHORTEST_LINE, can_copy, copies_now, suits_lines
from ipusim.kernels.summing import short_lines, sum_along_lines, sum_of_lines, summed
from ipusim.op import Composite, Op
from ipusim.types import Shape, TensorType, broadcast_shape, check
from ipusim.value import Value


class Identity(Composite):
    def expand(self, x: Value) -> Value:
        return x

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return dy

    def write_back(self, new: Value, x: Value) -> Value:
        return new


class Detach(Identity):
    differentiable = False


class Assign(Composite):
    """The second input. Run in place on the first, it replaces that value without depending on it."""

    def expand(self, target: Value, x: Value) -> Value:
        return x

    def grad(self, dy: Value, target: Value, x: Value, y: Value) -> tuple[None, Value]:
        return None, dy


class Reshape(Op):
    shape: Shape
    exact = True

    def infer(self, x: TensorType) -> TensorType:
        size = math.prod(self.shape)
        check(size == x.size, f"Cannot reshape {x.size} elements to {list(self.shape)}, which holds {size}.")
        return x if self.shape == x.shape else x.with_shape(self.shape)

    def run(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), *self.shape)

    def is_compiled(self, x: TensorType) -> bool:
        return True

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return dy.reshape(x.shape)

    def write_back(self, new: Value, x: Value) -> Value:
        return new.reshape(x.shape)


class Transpose(Op):
    permutation: Shape
    exact = True

    def infer(self, x: TensorType) -> TensorType:
        valid = sorted(self.permutation) == list(range(x.rank))
        check(valid, f"{list(self.permutation)} is not a permutation of the {x.rank} axes.")
        return x.with_shape(x.shape[axis] for axis in self.permutation)

    def run(self, x: np.ndarray) -> np.ndarray:
        view = x.transpose(0, *(axis + 1 for axis in self.permutation))
        return kernels.copied(view) if copies_now(x.shape[1:], x.dtype, _line(x.shape[1:], self.permutation)) else view

    def is_compiled(self, x: TensorType) -> bool:
        return can_copy(x.shape, x.dtype)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return self.write_back(dy, x)

    def write_back(self, new: Value, x: Value) -> Value:
        return Transpose(tuple(np.argsort(self.permutation).tolist()))(new)


class BroadcastTo(Op):
    shape: Shape
    exact = True

    def infer(self, x: TensorType) -> TensorType:
        check(broadcast_shape(x.shape, self.shape) == self.shape, f"Cannot broadcast {x} to {list(self.shape)}.")
        return x.with_shape(self.shape)

    def run(self, x: np.ndarray) -> np.ndarray:
        view = np.broadcast_to(with_rank(x, len(self.shape) + 1), (len(x), *self.shape))
        return kernels.copied(view) if copies_now(self.shape, x.dtype, view.shape[-1]) else view

    def is_compiled(self, x: TensorType) -> bool:
        return can_copy(self.shape, x.dtype)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return unbroadcast(dy, x)


class ReduceSum(Op):
    """The sum over `axes`, which are dropped. It lives here as the gradient of every broadcast."""

    axes: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(reduced_shape(x, self.axes))

    def run(self, x: np.ndarray) -> np.ndarray:
        if length := short_lines(x.shape[1:], x.dtype, self.axes):
            return sum_along_lines(x, length).reshape(x.shape[: -len(self.axes)])
        if not (length := self._length_of_lines(x.shape[1:], x.dtype)):
            return summed(x, tuple(axis + 1 for axis in self.axes), dtype=x.dtype)
        kept = (n for axis, n in enumerate(x.shape[1:]) if axis not in self.axes)
        return sum_of_lines(x.reshape(len(x), -1, length)).reshape(len(x), *kept)

    def is_compiled(self, x: TensorType) -> bool:
        return bool(self._length_of_lines(x.shape, x.dtype) or short_lines(x.shape, x.dtype, self.axes))

    def _length_of_lines(self, shape: Shape, dtype: np.dtype) -> int:
        """If the sum adds up lines that suit a kernel, as a bias's gradient does, return their length, or else 0."""
        leading = max(self.axes, default=-1) + 1
        is_leading = all(axis in self.axes or shape[axis] == 1 for axis in range(leading))
        length = math.prod(shape[leading:])
        return length * (is_leading and suits_lines(shape, dtype, length))

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return broadcast_to(keep_dims(dy, x, self.axes), x.shape)


@lru_cache(maxsize=1024)
def _line(shape: Shape, permutation: Shape) -> int:
    """The kernel copies whole lines if the last axis stays in place, and otherwise turns squares."""
    order = [axis for axis in permutation if shape[axis] > 1]
    return 0 if order == sorted(order) else shape[order[-1]] if order[-1] == max(order) else SHORTEST_LINE


def reduced_shape(x: TensorType, axes: Shape) -> Shape:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < x.rank for axis in axes)
    check(valid, f"The axes {list(axes)} must be distinct axes of a tensor of rank {x.rank}.")
    return tuple(length for axis, length in enumerate(x.shape) if axis not in axes)


def keep_dims(reduced: Value, x: Value, axes: Shape) -> Value:
    """Give a reduction of `x` its reduced axes back, with length 1."""
    return reduced.reshape(1 if axis in axes else length for axis, length in enumerate(x.shape))


def reduce_sum(x: Value, axes: Shape | None = None, keepdims: bool = False) -> Value:
    axes = tuple(range(x.rank)) if axes is None else axes
    total = ReduceSum(axes)(x) if axes else x
    return keep_dims(total, x, axes) if keepdims else total


def broadcast_to(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else BroadcastTo(shape)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x if source == destination else Transpose(tuple(order))(x)


def tile(x: Value, repeats: Shape) -> Value:
    """Repeat the whole of `x` along each axis."""
    spaced = x.reshape(n for length in x.shape for n in (1, length))
    copies = broadcast_to(spaced, tuple(n for pair in zip(repeats, x.shape) for n in pair))
    return copies.reshape(count * length for count, length in zip(repeats, x.shape))


def unbroadcast(dy: Value, x: Value) -> Value:
    """Sum a gradient over the axes along which `x` was broadcast."""
    padded = (1,) * (dy.rank - x.rank) + x.shape
    return reduce_sum(dy, tuple(axis for axis in range(dy.rank) if padded[axis] != dy.shape[axis])).reshape(x.shape)


def with_rank(x: np.ndarray, ndim: int) -> np.ndarray:
    """For kernels: insert axes after the row axis, so that NumPy broadcasts `x` as it would on one replica."""
    return x if x.ndim == ndim else x.reshape(len(x), *(1,) * (ndim - x.ndim), *x.shape[1:])


def with_rows(x: np.ndarray, rows: int) -> np.ndarray:
    """For kernels: a read-only view of `x` with `rows` rows, for NumPy functions that do not broadcast."""
    return x if len(x) == rows else np.broadcast_to(x, (rows, *x.shape[1:]))
