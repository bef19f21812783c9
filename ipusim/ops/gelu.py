"""The error function and both forms of GELU.

All three are the tanh of an odd polynomial, for which there are vector loops, whereas SciPy's erf is scalar code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.ops.activation import Activation, evaluated, exp
from ipusim.ops.elementwise import Exp
from ipusim.value import Value

_ERF = (1.12837927, 0.102769056, -1.91830921e-4, -6.19784563e-4, 8.76372931e-5, -5.66847029e-6, 1.41851932e-7)
"""The coefficients of x, x**3, ... in a minimax fit of atanh(erf(x)) on [0, 4.2], weighted for erf's relative error.

In float32 that error stays below 4e-7. The polynomial keeps rising beyond the range, so inputs need no clamping.
"""
_NORMAL = tuple(c / math.sqrt(2) ** (2 * i + 1) for i, c in enumerate(_ERF))
"""The same for erf(x / sqrt(2))."""
_CUBIC = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))
"""The two-term approximation that defines the tanh form of GELU."""


class Erf(Activation):
    def compute(self, x: np.ndarray) -> np.ndarray:
        return _tanh_of_odd(_ERF, x, x * x) if x.dtype == np.float32 else _exact_erf(x)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (dy * (2 / math.sqrt(math.pi) * Exp()(-x * x)),)


class Gelu(Activation):
    """The tanh form."""

    @staticmethod
    def formula(x: Any) -> Any:
        return x * _gate(x)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return evaluated(self.formula, x)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (GeluGrad()(dy, x),)


class GeluGrad(Activation):
    @staticmethod
    def formula(dy: Any, x: Any) -> Any:
        p = _gate(x)
        return dy * (p + (1 - p) * p * x * (x * x * (6 * _CUBIC[1]) + 2 * _CUBIC[0]))

    def compute(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return evaluated(self.formula, dy, x)


class GeluErf(Activation):
    @staticmethod
    def formula(x: Any) -> Any:
        return x * _normal_cdf(x)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return evaluated(self.formula, x)

    def partials(self, dy: Value, x: Value, y: Value) -> tuple[Value]:
        return (GeluErfGrad()(dy, x),)


class GeluErfGrad(Activation):
    @staticmethod
    def formula(dy: Any, x: Any) -> Any:
        return dy * (_normal_cdf(x) + exp(x * x * -0.5) * x * (1 / math.sqrt(2 * math.pi)))

    def compute(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return evaluated(self.formula, dy, x)


def _gate(x: Any, coefficients: Sequence[float] = _CUBIC) -> Any:
    """(1 + tanh(u)) / 2 of an odd polynomial u, which is the sigmoid of 2u."""
    square, doubled = x * x, 2 * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        doubled = square * doubled + 2 * coefficient
    return 1 / (exp(-(x * doubled)) + 1)


def _normal_cdf(x: Any) -> Any:
    return (_exact_erf(x / math.sqrt(2)) + 1) / 2 if isinstance(x, np.ndarray) else _gate(x, _NORMAL)


def _exact_erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # Only float64 needs it, and importing it would slow every rank's start.

    return erf(x)


def _tanh_of_odd(coefficients: Sequence[float], x: np.ndarray, square: np.ndarray) -> np.ndarray:
    """Return the tanh of an odd polynomial of `x`, by Horner's rule, allocating only the result."""
    result = square * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= square
    result += coefficients[0]
    result *= x
    return np.tanh(result, out=result)
