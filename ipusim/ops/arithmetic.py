"""Elementwise arithmetic beyond the basics: powers, remainders, rounding, clipping and scaled sums."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from ipusim.ops.elementwise import Elementwise, Mul, Stepped, Ufunc, masked, where, widened
from ipusim.types import FLOAT32, check, is_float
from ipusim.value import Value


class Square(Ufunc):
    ufunc = np.square
    formula = staticmethod(lambda x: x * x)
    operands = "numeric"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * (2 * x),)


class Decay(Mul):
    """A product in which a second factor of 0 clears the first, even if that is not finite."""

    overwrites = None

    @staticmethod
    def formula(x: Any, factor: Any) -> Any:  # type: ignore[override]
        return factor.is_zero().choose(0, x * factor)

    def compute(self, x: np.ndarray, factor: np.ndarray) -> np.ndarray:  # type: ignore[override]
        return masked(x * factor, factor != 0)


class Reciprocal(Ufunc):
    ufunc = np.reciprocal
    formula = staticmethod(lambda x: 1 / x)
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (-(dy * y) * y,)


class ConstantPower(Elementwise):
    exponent: float
    operands = "floating-point"

    def compute(self, x: np.ndarray) -> np.ndarray:
        # NumPy's general loop is slow for negative bases, and exported GELUs cube every activation.
        return x * x * x if self.exponent == 3 else x**self.exponent

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * (self.exponent * power(x, self.exponent - 1) if self.exponent else 0),)


class ScalarPow(Elementwise, abstract=True):
    """`Pow` of single float32 numbers, as the C library gives it in float64, so that a compiled chain can hold it."""

    formula = staticmethod(lambda base, exponent: base.to_the(exponent))

    def compute(self, base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
        return np.float_power(base, exponent).astype(FLOAT32)


class Expm1(Ufunc):
    ufunc = np.expm1
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * (y + 1),)


class Log1p(Ufunc):
    ufunc = np.log1p
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy / (x + 1),)


class Log2(Ufunc):
    ufunc = np.log2
    operands = "floating-point"

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy / (x * math.log(2)),)


class Fmod(Ufunc):
    """The remainder with the dividend's sign, as in C. As in PopART, only the dividend has a gradient."""

    ufunc: ClassVar[np.ufunc] = np.fmod
    operands = "numeric"

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, None]:
        return dy, None


class Remainder(Fmod):
    """The remainder with the divisor's sign, as in Python."""

    ufunc = np.remainder


class Ceil(Stepped):
    ufunc = np.ceil
    operands = "floating-point"


class Floor(Stepped):
    ufunc = np.floor
    operands = "floating-point"


class Round(Stepped):
    """Ties go to the even neighbour."""

    ufunc = np.rint
    operands = "floating-point"


class Clip(Elementwise):
    """None leaves a side open. As in PopART, an element that lies exactly on a bound gets no gradient."""

    low: float | None
    high: float | None
    operands = "numeric"

    def formula(self, x: Any) -> Any:
        raised = x if self.low is None else (x < self.low).choose(self.low, x)
        return raised if self.high is None else (raised > self.high).choose(self.high, raised)

    def compute(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "f":  # Unlike `maximum`, this keeps the sign of a zero that lies on a bound.
            return x.clip(-math.inf if self.low is None else self.low, math.inf if self.high is None else self.high)
        raised = x if self.low is None else np.maximum(x, self.low)
        return raised if self.high is None else np.minimum(raised, self.high)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        dx = dy if self.low is None else where(x > self.low, dy, 0)
        return (dx if self.high is None else where(x < self.high, dx, 0),)


def clip(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """A bound that no value of the dtype can pass is left out. `high` wins if it is below `low`."""
    check(not (math.isnan(low) or math.isnan(high)), f"The bounds must be numbers, but they are {low} and {high}.")
    if x.dtype.kind not in "iu":
        return Clip(None if low == -math.inf else float(low), None if high == math.inf else float(high))(x)
    limits = np.iinfo(x.dtype)
    return Clip(*(int(min(max(bound, limits.min), limits.max)) for bound in (low, high)))(x)


def power(x: Value, exponent: Value | float) -> Value:
    """The result has the dtype of `x`, whatever that of the exponent."""
    if is_float(x.dtype) and not isinstance(exponent, Value):
        return x if exponent == 1 else ConstantPower(float(exponent))(x)
    inverts = not isinstance(exponent, Value) and exponent < 0  # An unsigned type could not hold the exponent.
    dtype = FLOAT32 if inverts else _working_dtype(x, exponent)
    base = x.astype(dtype)
    return (base ** (exponent.astype(dtype) if isinstance(exponent, Value) else exponent)).astype(x.dtype)


def scale(x: Value, factor: Value | float) -> Value:
    return _scaled(x.astype(_working_dtype(x, factor)), factor).astype(x.dtype)


def scaled_add(x: Value, y: Value, a: Value | float = 1, b: Value | float = 1) -> Value:
    """`a * x + b * y`, rounded once to the dtype of `x`. The other three may have other dtypes."""
    dtype = _working_dtype(x, y, a, b)
    return (_scaled(x.astype(dtype), a) + _scaled(y.astype(dtype), b)).astype(x.dtype)


def increment_mod(x: Value, increment: float, modulus: float) -> Value:
    check(modulus > 0, f"The modulus must be positive, but it is {modulus}.")
    # A narrow integer could wrap round before the modulus applies.
    wide = x.astype(np.int64) if x.dtype.kind in "iu" else widened(x)
    return Remainder()(wide + increment, wide.lift(modulus)).astype(x.dtype)


def _scaled(x: Value, factor: Value | float) -> Value:
    if not isinstance(factor, Value):
        return x if factor == 1 else x * factor
    factor = factor.astype(x.dtype)
    return x * (factor.reshape(()) if factor.type.size == 1 else factor)


def _working_dtype(x: Value, *others: Value | float) -> np.dtype:
    """Integers stay exact as long as only whole numbers meet them."""
    if is_float(x.dtype):
        return np.promote_types(x.dtype, FLOAT32)
    fractional = any(is_float(other.dtype) if isinstance(other, Value) else other % 1 for other in others)
    return FLOAT32 if fractional else x.dtype
