"""Circular and hyperbolic functions. Tanh is with the activations."""

from __future__ import annotations

import numpy as np

from ipusim.ops.elementwise import Elementwise, Equal, Sqrt, Ufunc, where, widened
from ipusim.value import Value


class Smooth(Ufunc, abstract=True):
    """A function of one float, whose gradient follows from its `derivative`."""

    operands = "floating-point"

    def derivative(self, x: Value) -> Value:
        raise NotImplementedError

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return ((widened(dy) * self.derivative(widened(x))).astype(x.dtype),)


class Sin(Smooth):
    ufunc = np.sin

    def derivative(self, x: Value) -> Value:
        return Cos()(x)


class Cos(Smooth):
    ufunc = np.cos

    def derivative(self, x: Value) -> Value:
        return -Sin()(x)


class Tan(Smooth):
    ufunc = np.tan

    def derivative(self, x: Value) -> Value:
        y = self(x)
        return 1 + y * y


class Asin(Smooth):
    ufunc = np.arcsin

    def derivative(self, x: Value) -> Value:
        return 1 / Sqrt()((1 - x) * (1 + x))


class Acos(Smooth):
    ufunc = np.arccos

    def derivative(self, x: Value) -> Value:
        return -Asin().derivative(x)


class Atan(Smooth):
    ufunc = np.arctan

    def derivative(self, x: Value) -> Value:
        return 1 / (1 + x * x)


class Sinh(Smooth):
    ufunc = np.sinh

    def derivative(self, x: Value) -> Value:
        return Cosh()(x)


class Cosh(Smooth):
    ufunc = np.cosh

    def derivative(self, x: Value) -> Value:
        return Sinh()(x)


class Asinh(Smooth):
    ufunc = np.arcsinh

    def derivative(self, x: Value) -> Value:
        return 1 / Sqrt()(x * x + 1)


class Acosh(Smooth):
    ufunc = np.arccosh

    def derivative(self, x: Value) -> Value:
        return 1 / Sqrt()((x - 1) * (x + 1))


class Atanh(Smooth):
    ufunc = np.arctanh

    def derivative(self, x: Value) -> Value:
        return 1 / ((1 - x) * (1 + x))


class Atan2(Elementwise):
    """The angle of the point (x, y), given y first. Its gradient at the origin is 0."""

    operands = "floating-point"

    def compute(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        # Strides choose between NumPy's vector and scalar loops, which round differently.
        return np.arctan2(*map(np.ascontiguousarray, np.broadcast_arrays(y, x)))

    def partials(self, dz: Value, y: Value, x: Value, z: Value) -> tuple[Value, Value]:
        y, x = widened(y), widened(x)
        square = x * x + y * y
        common = widened(dz) / where(Equal()(square, square.lift(0)), 1, square)
        return (common * x).astype(z.dtype), (-common * y).astype(z.dtype)
