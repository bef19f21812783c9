"""Reductions over axes, positions of extremes, running sums and histograms. `ReduceSum` is with the shape ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ipusim.kernels.summing import short_lines, sum_along_lines, sum_of_squares, summed
from ipusim.op import Op
from ipusim.ops.elementwise import Equal, Exp, Sign, where, widened
from ipusim.ops.picking import PickClass
from ipusim.ops.shape import Transpose, broadcast_to, keep_dims, reduced_shape
from ipusim.types import INT32, UINT32, Shape, TensorType, check, check_axis
from ipusim.value import Value


class Reduce(Op, abstract=True):
    """A reduction over `axes`, which are dropped. Integer results are truncated."""

    axes: Shape

    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        raise NotImplementedError

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        """The gradient, in any shape that broadcasts to that of `x`. `dy` and `y` keep the reduced axes."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(reduced_shape(x, self.axes))

    def run(self, x: np.ndarray) -> np.ndarray:
        return self.combine(x, tuple(axis + 1 for axis in self.axes))

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        dx = self.partial(*map(widened, (keep_dims(dy, x, self.axes), x, keep_dims(y, x, self.axes))))
        return broadcast_to(dx.astype(x.dtype), x.shape)


class ReduceMean(Reduce):
    def run(self, x: np.ndarray) -> np.ndarray:
        if length := short_lines(x.shape[1:], x.dtype, self.axes):
            return sum_along_lines(x, length, is_mean=True).reshape(x.shape[: -len(self.axes)])
        return super().run(x)

    def is_compiled(self, x: TensorType) -> bool:
        return short_lines(x.shape, x.dtype, self.axes) > 0

    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return summed(x, axes) / _count(x.shape, axes)

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return dy / _count(x.shape, self.axes)


class ReduceMax(Reduce):
    """Every element that equals the result gets the whole gradient, as in PopART."""

    exact = True

    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return x.max(axes, initial=_value_range(x.dtype)[0])

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return where(Equal()(x, y), dy, 0)


class ReduceMin(ReduceMax):
    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return x.min(axes, initial=_value_range(x.dtype)[1])


class ReduceProd(Reduce):
    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return x.prod(axes)

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return dy * ProductOfOthers(self.axes)(x)


class ProductOfOthers(Op):
    """For each element, the product of the rest along `axes`. Dividing the whole product would fail on zeros."""

    axes: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x

    def run(self, x: np.ndarray) -> np.ndarray:
        axes, last = [axis + 1 for axis in self.axes], range(x.ndim - len(self.axes), x.ndim)
        moved = np.moveaxis(x, axes, last)
        lines = moved.reshape(*moved.shape[: last.start], _count(x.shape[1:], self.axes))
        product = np.ones(lines.shape, x.dtype)
        product[..., 1:] = lines[..., :-1].cumprod(-1)
        product[..., :-1] *= lines[..., :0:-1].cumprod(-1)[..., ::-1]
        return np.moveaxis(product.reshape(moved.shape), last, axes)


class ReduceL1(Reduce):
    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return summed(np.abs(x), axes)

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return dy * Sign()(x)


class ReduceSumSquare(Reduce):
    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return sum_of_squares(x, axes)

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return 2 * dy * x


class ReduceL2(Reduce):
    """The gradient of a norm of 0 is 0."""

    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return np.sqrt(sum_of_squares(x, axes))

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return dy / where(y > 0, y, 1) * x


class ReduceLogSum(Reduce):
    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return np.log(summed(x, axes))

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return dy * Exp()(-y)


class ReduceLogSumExp(Reduce):
    def combine(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        x = x if x.dtype.kind == "f" else x.astype(np.float64)
        peak = np.nan_to_num(x.max(axes, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
        return np.log(summed(np.exp(x - peak), axes)) + peak.squeeze(axes)

    def partial(self, dy: Value, x: Value, y: Value) -> Value:
        return dy * Exp()(x - y)


class Position(Op, abstract=True):
    """The index of one element in each line along `axis`, which is dropped."""

    axis: int
    differentiable = False

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        check(x.shape[self.axis], f"Axis {self.axis} is empty, so it has no element to choose.")
        return TensorType(reduced_shape(x, (self.axis,)), INT32)


class ArgMax(Position):
    last: bool = False
    """Of equal elements, choose the last rather than the first."""
    find: ClassVar[Any] = staticmethod(np.argmax)

    def run(self, x: np.ndarray) -> np.ndarray:
        axis = self.axis + 1
        return x.shape[axis] - 1 - self.find(np.flip(x, axis), axis) if self.last else self.find(x, axis)


class ArgMin(ArgMax):
    find = staticmethod(np.argmin)


class ArgMedian(Position):
    """Of two middle elements, the smaller."""

    def run(self, x: np.ndarray) -> np.ndarray:
        axis = self.axis + 1
        return x.argsort(axis, kind="stable").take((x.shape[axis] - 1) // 2, axis)


class CumSum(Op):
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        return x

    def run(self, x: np.ndarray) -> np.ndarray:
        result = np.zeros_like(x)
        source, target = (np.moveaxis(a, self.axis + 1, 0)[:: -1 if self.reverse else 1] for a in (x, result))
        if self.exclusive:
            source, target = source[:-1], target[1:]
        np.cumsum(source, 0, x.dtype, target)
        return result

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return CumSum(self.axis, self.exclusive, not self.reverse)(dy)


class Histogram(Op):
    """Counts of all elements. Bin i holds `levels[i - 1] <= x < levels[i]`, and the two outer bins are open."""

    levels: tuple[float, ...]
    absolute: bool = False
    differentiable = False

    def infer(self, x: TensorType) -> TensorType:
        ascending = list(self.levels) == sorted(self.levels)
        check(self.levels and ascending, f"Expected one or more levels in ascending order, not {list(self.levels)}.")
        return TensorType((len(self.levels) + 1,), UINT32)

    def run_row(self, x: np.ndarray) -> np.ndarray:
        x = np.abs(x) if self.absolute else x
        return np.diff([0, *(np.count_nonzero(x < level) for level in self.levels), x.size])


def reduce(op: Callable[[Shape], Op], x: Value, axes: Shape | None = None, keepdims: bool = False) -> Value:
    """Apply a reduction over `axes`, by default all. With no axes, each element is reduced on its own."""
    axes = _sorted_axes(x, axes)
    y = op(axes)(x)
    return keep_dims(y, x, axes) if keepdims else y


def locate(op: Position, x: Value, keepdims: bool = False) -> Value:
    return keep_dims(op(x), x, (op.axis,)) if keepdims else op(x)


def median(x: Value, axes: Shape | None = None, keepdims: bool = False) -> tuple[Value, Value]:
    """Return the medians, and their indices within the flattened `axes`."""
    axes = _sorted_axes(x, axes)
    kept = reduced_shape(x.type, axes)
    order = (*(axis for axis in range(x.rank) if axis not in axes), *axes)
    lines = Transpose(order)(x).reshape((*kept, _count(x.shape, axes)))
    indices = ArgMedian(len(kept))(lines)
    values = PickClass()(lines, indices)
    return (keep_dims(values, x, axes), keep_dims(indices, x, axes)) if keepdims else (values, indices)


def _sorted_axes(x: Value, axes: Shape | None) -> Shape:
    return tuple(range(x.rank) if axes is None else sorted(axes))


def _count(shape: Shape, axes: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)


def _value_range(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
