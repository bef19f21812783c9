"""Activation functions."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.shape import reduce_sum
from ipusim.types import TensorType, check_axis, check_float
from ipusim.value import Value


class Relu(Elementwise):
    exact = True

    def compute(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, x.dtype.type(0))

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (ReluGrad()(dy, y),)


class ReluGrad(Elementwise):
    """`dy` where `y` is positive, and exactly 0 elsewhere, even if `dy` is infinite."""

    exact = True

    def compute(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        # Multiplying the bits is several times faster than np.where, whose branches the CPU cannot predict.
        return (dy.view(f"u{dy.itemsize}") * (y > 0)).view(dy.dtype)

    def partials(self, dz: Value, dy: Value, y: Value, z: Value) -> tuple[Value, None]:
        return self(dz, y), None


class Softmax(Op):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_float(x)
        check_axis(self.axis, x)
        return x

    def run(self, x: np.ndarray) -> np.ndarray:
        axis = self.axis + 1
        e = x - x.max(axis, keepdims=True, initial=-np.inf)
        np.exp(e, out=e)
        e /= e.sum(axis, keepdims=True)
        return e

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return y * (dy - reduce_sum(dy * y, (self.axis,), keepdims=True))
