"""Hyper-parameters, and arithmetic on them that keeps track of whether the host may change the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipusim.value import Value

Scalar = Any
"""A float32 number in a rule: a `np.float32` if it can never change, otherwise a Value. Both give the same bits."""


@dataclass(frozen=True)
class Hyper:
    """A hyper-parameter, or a product or quotient of several, with what is known about whether it can change."""

    value: float
    const: bool = True
    """Every value that it is computed from is const. Otherwise the Program has a variable for it."""
    settled: bool = False
    """It cannot change although it is not const, as with a changeable rate times a const weight decay of 0."""
    scale_power: int = 0
    """It is proportional to this power of the loss scale, which automatic loss scaling changes on the device."""

    @property
    def fixed(self) -> bool:
        """Whether the value can be compiled in."""
        return self.const or self.settled

    @property
    def is_zero(self) -> bool:
        """It is zero now and will stay so."""
        return self.fixed and self.value == 0

    def __mul__(self, other: Hyper | float) -> Hyper:
        other = other if isinstance(other, Hyper) else Hyper(other)
        settled = (self.fixed and other.fixed) or self.is_zero or other.is_zero
        return Hyper(
            self.value * other.value, self.const and other.const, settled, self.scale_power + other.scale_power
        )

    def __truediv__(self, other: Hyper | float) -> Hyper:
        other = other if isinstance(other, Hyper) else Hyper(other)
        inverse = self * (1 / other)
        return Hyper(self.value / other.value, inverse.const, inverse.settled, inverse.scale_power)

    def __rtruediv__(self, other: float) -> Hyper:
        return Hyper(other / self.value, self.const, self.settled, -self.scale_power)

    def __rsub__(self, other: float) -> Hyper:
        return Hyper(other - self.value, self.const, self.settled)


def is_number(scalar: Scalar, number: float) -> bool:
    """Tell whether `scalar` is compiled in and equals `number`."""
    return not isinstance(scalar, Value) and bool(scalar == number)


def times(x: Value, scalar: Scalar) -> Value:
    """`x * scalar`, at no cost for a fixed 1."""
    return x if is_number(scalar, 1) else x * scalar


def plus(x: Value, y: Value, scalar: Scalar) -> Value:
    """`x + y * scalar`, at no cost for a fixed 0."""
    return x if is_number(scalar, 0) else x + times(y, scalar)


def average(old: Value, new: Value, decay: Scalar) -> Value:
    """One step of an exponential moving average."""
    return plus(times(new, 1 - decay), old, decay)
