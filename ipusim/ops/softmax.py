"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ipusim import kernels
from ipusim.graph import Tensor
from ipusim.kernels import suits_lines
from ipusim.kernels.summing import summed
from ipusim.op import Op
from ipusim.ops.elementwise import multiply_into
from ipusim.ops.loss import NegativeLogLikelihoodGrad, SoftmaxLossGrad
from ipusim.ops.shape import with_rows
from ipusim.pool import map_shares
from ipusim.types import Shape, TensorType, check_axis, check_float
from ipusim.value import Value

_SHORT_AXIS = 16
_PIECE_ELEMENTS = 1 << 16
_CACHED_ELEMENTS = 1 << 18


class AlongAxis(Op, abstract=True):
    """The inputs and the result have one type, and each line along `axis` is computed on its own."""

    axis: int
    formula: ClassVar[Any] = None
    """The same as `compute` up to rounding, for `kernels.for_each_line`."""

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        check_float(x)
        check_axis(self.axis, x)
        return x

    def compute(self, *axis_and_inputs: Any, **_: Any) -> np.ndarray:
        raise NotImplementedError

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        """A large input is cut into runs of lines that fit in cache. A line's bits do not depend on the cut."""
        axis, largest = self.axis + 1, max(inputs, key=len)
        if self._has_compiled_lines(largest.shape[1:], largest.dtype):
            kernels.for_each_line(self.formula, [result := np.empty_like(largest)], inputs)
            return result
        if largest.size <= _CACHED_ELEMENTS or axis != largest.ndim - 1:
            return self.compute(axis, *inputs)
        length, result = largest.shape[axis], np.empty_like(largest)
        target, *sources = (with_rows(x, len(result)).reshape(-1, length) for x in (result, *inputs))
        step = max(_PIECE_ELEMENTS // length, 1)

        def fill(starts: Sequence[int]) -> None:
            for start in starts:
                target[start : start + step] = self.compute(1, *(x[start : start + step] for x in sources))

        map_shares(fill, range(0, len(target), step))
        return result

    def is_compiled(self, x: TensorType, *others: TensorType) -> bool:
        return self._has_compiled_lines(x.shape, x.dtype)

    def _has_compiled_lines(self, shape: Shape, dtype: np.dtype) -> bool:
        """Only a class that defines `formula` itself qualifies: an inherited one may not match its `compute`."""
        return "formula" in vars(type(self)) and self.axis == len(shape) - 1 and suits_lines(shape, dtype, shape[-1])


class Softmax(AlongAxis):
    @staticmethod
    def formula(y: Any, x: Any) -> None:
        y.store((x - x.max()).exp())
        y.store(y / y.sum())

    def compute(self, axis: int, x: np.ndarray) -> np.ndarray:
        e = x - _peak(x, axis)
        np.exp(e, out=e)
        e /= summed(e, (axis,), keepdims=True)
        return e

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        """Under a likelihood loss, skip the division by the probability and the product that undoes it.

        This is PopART's SoftmaxGradDirect. In float16 that quotient overflows, or meets the loss's floor.
        """
        source = dy.producer if isinstance(dy, Tensor) else None
        under_loss = source and isinstance(source.op, NegativeLogLikelihoodGrad) and source.inputs[1] is y
        if source and under_loss and self.axis == y.rank - 1:
            return SoftmaxLossGrad()(*source.inputs)
        return SoftmaxGrad(self.axis)(dy, y)


class SoftmaxGrad(AlongAxis):
    @staticmethod
    def formula(dx: Any, dy: Any, y: Any) -> None:
        dx.store((dy - (dy * y).sum()) * y)

    def compute(self, axis: int, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        dx = dy * y
        return multiply_into(np.subtract(dy, summed(dx, (axis,), keepdims=True), out=dx), y)


class LogSoftmax(AlongAxis):
    @staticmethod
    def formula(y: Any, x: Any) -> None:
        shifted = x - x.max()
        y.store(shifted - shifted.exp().sum().log())

    def compute(self, axis: int, x: np.ndarray) -> np.ndarray:
        shifted = x - _peak(x, axis)
        shifted -= np.log(summed(np.exp(shifted), (axis,), keepdims=True))
        return shifted

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return LogSoftmaxGrad(self.axis)(dy, y)


class LogSoftmaxGrad(AlongAxis):
    @staticmethod
    def formula(dx: Any, dy: Any, y: Any) -> None:
        dx.store(dy - y.exp() * dy.sum())

    def compute(self, axis: int, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        spread = np.exp(y) * summed(dy, (axis,), keepdims=True)
        return np.subtract(dy, spread, out=spread)


def _peak(x: np.ndarray, axis: int) -> np.ndarray:
    if axis == x.ndim - 1 and x.shape[axis] <= _SHORT_AXIS:
        # NumPy reduces a short last axis slowly, line by line. A maximum is exact, so any order gives the same bits.
        return np.ascontiguousarray(np.moveaxis(x, axis, 0)).max(0, initial=-np.inf)[..., None]
    return x.max(axis, keepdims=True, initial=-np.inf)
