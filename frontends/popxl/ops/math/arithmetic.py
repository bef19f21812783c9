"""Elementwise arithmetic. Binary ops broadcast as NumPy does. A trailing `_` means in place."""

from __future__ import annotations

import functools
import math

from ipusim.ops import arithmetic, elementwise, trigonometry
from popxl.building import apply, apply_in_place, operands
from popxl.ops.math.rules import apply_binary, through_floats, with_factors
from popxl.tensor import Tensor

__all__ = [
    "abs",
    "add",
    "add_",
    "ceil",
    "clamp",
    "clip",
    "cos",
    "div",
    "exp",
    "exp_",
    "floor",
    "fmod",
    "increment_mod",
    "increment_mod_",
    "log",
    "log2",
    "maximum",
    "mul",
    "negate",
    "pow",
    "scaled_add",
    "scaled_add_",
    "sign",
    "sin",
    "sqrt",
    "sub",
]


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs + rhs`. The tensors have one dtype, and broadcast as in NumPy."""
    return apply_binary(elementwise.Add(), lhs, rhs)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Add `rhs` to `lhs` in place. `rhs` must broadcast to the shape of `lhs`."""
    lhs, rhs = operands(lhs, rhs)
    return apply_in_place(elementwise.Add(), lhs=lhs, rhs=rhs)


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs - rhs`. The tensors have one dtype, and broadcast as in NumPy."""
    return apply_binary(elementwise.Sub(), lhs, rhs)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs * rhs`. The tensors have one dtype, and broadcast as in NumPy."""
    return apply_binary(elementwise.Mul(), lhs, rhs)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs / rhs`. Integers give an integer, rounded towards zero."""
    return apply_binary(elementwise.Div(), lhs, rhs)


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return the remainder of `lhs / rhs`. It has the sign of `lhs`, as in C."""
    return apply_binary(arithmetic.Fmod(), lhs, rhs)


def pow(t: Tensor, e: Tensor | float) -> Tensor:
    """Raise each element of `t` to the power `e`, a number or a tensor that broadcasts with `t`."""
    if isinstance(t, Tensor) and isinstance(e, int | float):
        return apply(lambda x: arithmetic.power(x, e), t=t)
    return apply_binary(arithmetic.power, t, e)


def maximum(*ts: Tensor) -> Tensor:
    """Return the largest of the tensors' elements at each position. They broadcast as in NumPy."""
    if not ts:
        raise ValueError("maximum needs at least one tensor.")
    return apply(lambda *xs: functools.reduce(elementwise.Maximum(), xs), *operands(*ts))


def scaled_add(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """`a * X + b * Y`, in the dtype of `X`."""
    return with_factors(apply, arithmetic.scaled_add, X=X, Y=Y, a=a, b=b)


def scaled_add_(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """Write `a * X + b * Y` into `X`."""
    return with_factors(apply_in_place, arithmetic.scaled_add, X=X, Y=Y, a=a, b=b)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`(t + increment) % modulus`."""
    return apply(lambda x: arithmetic.increment_mod(x, increment, modulus), t=t)


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    """Like `increment_mod`, but in place."""
    return apply_in_place(lambda x: arithmetic.increment_mod(x, increment, modulus), t=t)


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """Limit each element to the range from `min` to `max`."""
    return apply(lambda x: arithmetic.clip(x, min, max), t=t)


clamp = clip


def negate(t: Tensor) -> Tensor:
    """Return `-t`."""
    return apply(elementwise.Neg(), t=t)


def abs(t: Tensor) -> Tensor:
    """Return the absolute value of each element."""
    return apply(elementwise.Abs(), t=t)


def sign(t: Tensor) -> Tensor:
    """Return -1, 0 or 1 for each element that is negative, zero or positive."""
    return apply(elementwise.Sign(), t=t)


def ceil(t: Tensor) -> Tensor:
    """Round each element up to a whole number, keeping the dtype."""
    return apply(through_floats(arithmetic.Ceil()), t=t)


def floor(t: Tensor) -> Tensor:
    """Round each element down to a whole number, keeping the dtype."""
    return apply(through_floats(arithmetic.Floor()), t=t)


def sqrt(t: Tensor) -> Tensor:
    """Return the square root of each element."""
    return apply(through_floats(elementwise.Sqrt()), t=t)


def exp(t: Tensor) -> Tensor:
    """Return e to the power of each element."""
    return apply(through_floats(elementwise.Exp()), t=t)


def exp_(t: Tensor) -> Tensor:
    """Like `exp`, but in place."""
    return apply_in_place(through_floats(elementwise.Exp()), t=t)


def log(t: Tensor) -> Tensor:
    """Return the natural logarithm of each element."""
    return apply(through_floats(elementwise.Log()), t=t)


def log2(t: Tensor) -> Tensor:
    """Return the base 2 logarithm of each element."""
    return apply(through_floats(arithmetic.Log2()), t=t)


def sin(t: Tensor) -> Tensor:
    """Return the sine of each element, given in radians."""
    return apply(through_floats(trigonometry.Sin()), t=t)


def cos(t: Tensor) -> Tensor:
    """Return the cosine of each element, given in radians."""
    return apply(through_floats(trigonometry.Cos()), t=t)
