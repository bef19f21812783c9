"""Softmax and its logarithm."""

from __future__ import annotations

import numpy as np

from ipusim.graph import Tensor
from ipusim.op import Op
from ipusim.ops.elementwise import multiply_into
from ipusim.ops.loss import NegativeLogLikelihoodGrad, SoftmaxLossGrad
from ipusim.types import TensorType, check_axis, check_float
from ipusim.value import Value

_SHORT_AXIS = 16


class AlongAxis(Op, abstract=True):
    """The inputs and the result have one type, and each line along `axis` is computed on its own."""

    axis: int

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        check_float(x)
        check_axis(self.axis, x)
        return x


class Softmax(AlongAxis):
    def run(self, x: np.ndarray) -> np.ndarray:
        axis = self.axis + 1
        e = x - _peak(x, axis)
        np.exp(e, out=e)
        e /= e.sum(axis, keepdims=True)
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
    def run(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        dx = dy * y
        return multiply_into(np.subtract(dy, dx.sum(self.axis + 1, keepdims=True), out=dx), y)


class LogSoftmax(AlongAxis):
    def run(self, x: np.ndarray) -> np.ndarray:
        axis = self.axis + 1
        shifted = x - _peak(x, axis)
        shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
        return shifted

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return LogSoftmaxGrad(self.axis)(dy, y)


class LogSoftmaxGrad(AlongAxis):
    def run(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        spread = np.exp(y) * dy.sum(self.axis + 1, keepdims=True)
        return np.subtract(dy, spread, out=spread)


def _peak(x: np.ndarray, axis: int) -> np.ndarray:
    if axis == x.ndim - 1 and x.shape[axis] <= _SHORT_AXIS:
        # NumPy pays a call for each line of a last axis. A maximum is exact, so the order of comparisons is free.
        return np.ascontiguousarray(np.moveaxis(x, axis, 0)).max(0, initial=-np.inf)[..., None]
    return x.max(axis, keepdims=True, initial=-np.inf)
