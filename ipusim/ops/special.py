"""Special functions, which SciPy computes, and running sums of exponentials."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import Elementwise, Equal, Exp, Log, Sign, where, widened
from ipusim.types import TensorType, check, check_axis, check_float
from ipusim.value import Value

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ROOT_OF_TWO_PI = math.sqrt(2 * math.pi)
_DERIVATIVES: dict[str, Callable[[Value, Value], Value]] = {
    "erfc": lambda x, y: -_ERF_SLOPE * Exp()(-x * x),
    "erfcx": lambda x, y: 2 * x * y - _ERF_SLOPE,
    "erfinv": lambda x, y: Exp()(y * y) / _ERF_SLOPE,
    "gammaln": lambda x, y: Polygamma(0)(x),
    "i0": lambda x, y: Special("i1")(x),
    "i0e": lambda x, y: Special("i1e")(x) - Sign()(x) * y,
    "i1": lambda x, y: where(Equal()(x, x.lift(0)), 0.5, Special("i0")(x) - y / x),
    "i1e": lambda x, y: where(Equal()(x, x.lift(0)), 0.5, Special("i0e")(x) - y * (Sign()(x) + 1 / x)),
    "log_ndtr": lambda x, y: _ERF_SLOPE / math.sqrt(2) / Special("erfcx")(x / -math.sqrt(2)),
    "ndtri": lambda x, y: _ROOT_OF_TWO_PI * Exp()(y * y / 2),
}
"""For each function, its derivative in terms of its argument and its value."""


class Special(Elementwise):
    """The function of this name in `scipy.special`."""

    function: str
    operands = "floating-point"

    def __post_init__(self) -> None:
        check(self.function in _DERIVATIVES, f"Unknown function '{self.function}'. Use one of {list(_DERIVATIVES)}.")

    def compute(self, x: np.ndarray) -> np.ndarray:
        import scipy.special  # Imported late, because it would slow every rank's start.

        return getattr(scipy.special, self.function)(x.astype(np.float64)).astype(x.dtype)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return ((widened(dy) * _DERIVATIVES[self.function](widened(x), widened(y))).astype(x.dtype),)


class Polygamma(Elementwise):
    """The derivative of this order of the digamma function, which is order 0."""

    order: int
    operands = "floating-point"

    def compute(self, x: np.ndarray) -> np.ndarray:
        from scipy.special import polygamma

        return polygamma(self.order, x.astype(np.float64)).astype(x.dtype)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return ((widened(dy) * Polygamma(self.order + 1)(widened(x))).astype(x.dtype),)


class LogCumSumExp(Op):
    """`log(cumsum(exp(x)))` along `axis`, without overflow. `reverse` starts at the end."""

    axis: int
    reverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check_float(x)
        check_axis(self.axis, x)
        return x

    def run(self, x: np.ndarray) -> np.ndarray:
        axis = self.axis + 1
        flipped = (axis,) if self.reverse else ()
        return np.flip(np.logaddexp.accumulate(np.flip(x, flipped), axis, np.float64), flipped).astype(x.dtype)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        """Each element gets the sum of `dy * exp(x - y)` over the results that include it, found from logarithms."""

        def total(weights: Value) -> Value:
            logarithms = where(weights > 0, Log()(weights) - widened(y), -math.inf)
            return Exp()(LogCumSumExp(self.axis, not self.reverse)(logarithms) + widened(x))

        return where(x > -math.inf, total(widened(dy)) - total(-widened(dy)), 0).astype(x.dtype)
