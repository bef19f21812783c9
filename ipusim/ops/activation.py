"""Activation functions. The common ones have a gradient op of their own, which allocates only its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.ops.arithmetic import clip
from ipusim.ops.elementwise import Abs, Elementwise, Exp, Minimum, Ufunc, masked, multiply_into, where, widened
from ipusim.value import Value


class Activation(Elementwise, abstract=True):
    operands = "floating-point"


class Relu(Elementwise):
    formula = staticmethod(lambda x: (x < 0).choose(0, x))
    exact = True

    def compute(self, x: np.ndarray) -> np.ndarray:
        # With a scalar bound, NumPy vectorises `clip` but not `maximum`.
        return x.clip(0, np.inf) if x.dtype.kind == "f" else np.maximum(x, x.dtype.type(0))

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (ReluGrad()(dy, y),)


class ReluGrad(Elementwise):
    """`dy` where `y` is positive, and exactly 0 elsewhere, even if `dy` is infinite."""

    formula = staticmethod(lambda dy, y: (y > 0).choose(dy, 0))
    exact = True

    def compute(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        return masked(dy, y > 0)

    def partials(self, dz: Value, dy: Value, y: Value, z: Value) -> tuple[Value, None]:
        return self(dz, y), None


class LeakyRelu(Activation):
    alpha: float

    def compute(self, x: np.ndarray) -> np.ndarray:
        y = np.minimum(x, 0)
        y *= self.alpha
        y += np.maximum(x, 0)
        return y

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        passed = ReluGrad()(dy, x)
        return (passed + (dy - passed) * self.alpha,)


class Elu(Activation):
    """`gain * x` above 0 and `gain * alpha * expm1(x / width)` below, which covers ELU, SELU and CELU."""

    alpha: float
    gain: float = 1.0
    width: float = 1.0

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self.gain * (np.maximum(x, 0) + self.alpha * np.expm1(np.minimum(x, 0) / self.width))

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        below = self.alpha / self.width * Exp()(Minimum()(x, x.lift(0)) / self.width)
        return (dy * (self.gain * where(x > 0, 1, below)),)


class Tanh(Ufunc):
    ufunc = np.tanh
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (TanhGrad()(dy, y),)


class TanhGrad(Activation):
    formula = staticmethod(lambda dy, y: (1 - y * y) * dy)

    def compute(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        slope = y * y
        return multiply_into(np.subtract(1, slope, out=slope), dy)


class Sigmoid(Activation):
    def compute(self, x: np.ndarray) -> np.ndarray:
        inverse = np.exp(-x)  # Where this overflows, dividing by it still gives the right 0.
        inverse += 1
        return np.divide(1, inverse, out=inverse)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (SigmoidGrad()(dy, y),)


class SigmoidGrad(Activation):
    formula = staticmethod(lambda dy, y: (1 - y) * y * dy)

    def compute(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        slope = 1 - y
        slope *= y
        return multiply_into(slope, dy)


class Swish(Activation):
    @staticmethod
    def formula(x: Any) -> Any:
        return x / (exp(-x) + 1)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return evaluated(self.formula, x)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (SwishGrad()(dy, x),)


class SwishGrad(Activation):
    @staticmethod
    def formula(dy: Any, x: Any) -> Any:
        sigmoid = 1 / (exp(-x) + 1)
        return ((1 - sigmoid) * x + 1) * sigmoid * dy

    def compute(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return evaluated(self.formula, dy, x)


class Softplus(Activation):
    def compute(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * Sigmoid()(x),)


class Softsign(Activation):
    def compute(self, x: np.ndarray) -> np.ndarray:
        return x / (1 + np.abs(x))

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        divisor = 1 + Abs()(x)
        return (dy / divisor / divisor,)


def prelu(x: Value, slope: Value) -> Value:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return Relu()(x) + slope * Minimum()(x, x.lift(0))


def thresholded_relu(x: Value, threshold: float) -> Value:
    """`x` where it exceeds the threshold, and 0 elsewhere."""
    return where(x > threshold, x, 0)


def shrink(x: Value, threshold: float, bias: float) -> Value:
    """Move `x` towards 0 by `bias`, and give 0 within the threshold."""
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    """`alpha * x + beta`, clipped to [0, 1]."""
    return clip(widened(x) * alpha + beta, 0, 1).astype(x.dtype)


def hard_swish(x: Value) -> Value:
    """`x * clip(x / 6 + 1 / 2, 0, 1)`."""
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def mish(x: Value) -> Value:
    """`x * tanh(softplus(x))`."""
    return x * Tanh()(Softplus()(x))


def exp(x: Any) -> Any:
    """For formulas, which also run on float64 arrays."""
    return np.exp(x) if isinstance(x, np.ndarray) else x.exp()


def evaluated(formula: Callable[..., Any], *inputs: np.ndarray) -> np.ndarray:
    """For kernels: NumPy cannot give the bits of a compiled `exp`, so float32 is compiled at any size."""
    return kernels.evaluate(formula, *inputs) if inputs[0].dtype == np.float32 else formula(*inputs)
