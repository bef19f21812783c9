"""Symbolic values, with the operators that let gradients and optimizers read like the maths."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ipusim.emitter import OPS, current_emitter
from ipusim.types import Shape, TensorType


class Value:
    """A tensor of a Graph or a slot of a Program. Values compare by identity."""

    __array_ufunc__ = None  # Makes `np.float32(2) * value` reach `__rmul__`.

    def __init__(self, type: TensorType) -> None:
        self.type = type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    def lift(self, other: Value | float) -> Value:
        """Turn a number into a scalar of this value's dtype."""
        return other if isinstance(other, Value) else full((), self.dtype, other)

    def astype(self, dtype: DTypeLike) -> Value:
        return self if self.dtype == dtype else _op("Cast", np.dtype(dtype))(self)

    def reshape(self, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else _op("Reshape", shape)(self)

    def __neg__(self) -> Value:
        return _op("Neg")(self)

    def __add__(self, other: Value | float) -> Value:
        return _op("Add")(self, self.lift(other))

    def __sub__(self, other: Value | float) -> Value:
        return _op("Sub")(self, self.lift(other))

    def __mul__(self, other: Value | float) -> Value:
        return _op("Mul")(self, self.lift(other))

    def __truediv__(self, other: Value | float) -> Value:
        return _op("Div")(self, self.lift(other))

    def __pow__(self, other: Value | float) -> Value:
        return _op("Pow")(self, self.lift(other))

    def __gt__(self, other: Value | float) -> Value:
        return _op("Greater")(self, self.lift(other))

    def __lt__(self, other: Value | float) -> Value:
        return _op("Less")(self, self.lift(other))

    def __radd__(self, other: float) -> Value:
        return self.lift(other) + self

    def __rsub__(self, other: float) -> Value:
        return self.lift(other) - self

    def __rmul__(self, other: float) -> Value:
        return self.lift(other) * self

    def __rtruediv__(self, other: float) -> Value:
        return self.lift(other) / self


def full(shape: Iterable[int], dtype: DTypeLike, value: float) -> Value:
    number = value.item() if isinstance(value, np.generic) else value
    return _op("Full", TensorType(shape, dtype), number)()


def zeros_like(x: Value) -> Value:
    return _op("Full", x.type, 0)()


def constant(data: np.ndarray) -> Value:
    return current_emitter().constant(data)


def _op(name: str, *attributes: Any) -> Any:
    # By name, because the modules that define these ops are themselves written with Values.
    factory: Any = OPS[name]
    return factory(*attributes)
