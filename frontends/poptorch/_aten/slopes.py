"""PyTorch's gradient, where that of poprep's ops differs: at ties, at zeros, and where a formula saturates."""

from __future__ import annotations

from typing import Any

from ipusim.op import Composite
from ipusim.ops.elementwise import Equal, where
from ipusim.ops.shape import unbroadcast
from ipusim.value import Value


class WithSlopes(Composite):
    """The first input. The others come in pairs: an operand, and the first input's derivative by that operand."""

    def expand(self, y: Value, *pairs: Value) -> Value:
        return y

    def grad(self, dy: Value, y: Value, *pairs_and_result: Value) -> list[Value | None]:
        gradients: list[Value | None] = [None]
        for x, slope in zip(pairs_and_result[::2], pairs_and_result[1::2]):
            # A slope of 0 stops an infinite gradient too, as in the square root of `maximum(x, 0)`.
            gradients += [unbroadcast(where(is_zero(slope), 0, dy * slope), x), None]
        return gradients


def with_slopes(y: Value, *pairs: tuple[Value, Any]) -> Value:
    """Return `y`, with the derivative `slope` for each `(x, slope)`. A reduction's `y` must keep its axes."""
    return WithSlopes()(y, *(value for x, slope in pairs for value in (x, y.lift(slope).astype(y.dtype))))


def is_zero(x: Value) -> Value:
    return Equal()(x, x.lift(0))
