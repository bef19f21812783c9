"""Elementwise float32 formulas as one pass over memory, where NumPy would make a pass for each operation."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.compiled.jit import FLOAT, FLOATS, SIZE, Function, vector_lanes

_LARGEST_EXPONENT = 87.0
_LN2_PARTS = (0.693359375, -2.12194440e-4)  # The first has few bits, so its product with a whole number is exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a whole number, which is then the low bits of the float.


class Lanes:
    """A vector of floats in the function that is being written. Arithmetic on it writes more of that function."""

    def __init__(self, code: Function, vector: Any) -> None:
        self.code = code
        self.vector = vector

    def __add__(self, other: Lanes | float) -> Lanes:
        return Lanes(self.code, self.code.fadd(self.vector, self._operand(other)))

    def __mul__(self, other: Lanes | float) -> Lanes:
        return Lanes(self.code, self.code.fmul(self.vector, self._operand(other)))

    def __rsub__(self, other: float) -> Lanes:
        return Lanes(self.code, self.code.fsub(self._operand(other), self.vector))

    def sigmoid(self) -> Lanes:
        code, one = self.code, self._operand(1)
        # With -x = n ln 2 + r, exp(-x) is 2**n times a short series in r.
        shifted = self * (-1 / math.log(2)) + _ROUNDER
        n = shifted + -_ROUNDER
        r = (0 - (self + n * _LN2_PARTS[0])) + n * -_LN2_PARTS[1]
        series = r * (1 / math.factorial(7))
        for power in range(6, 0, -1):
            series = (series + 1 / math.factorial(power)) * r
        words = ir.VectorType(ir.IntType(32), self.vector.type.count)
        exponent = code.shl(code.bitcast(shifted.vector, words), words([23] * words.count))
        exp = code.bitcast(code.add(code.bitcast((series + 1).vector, words), exponent), self.vector.type)
        result = code.fdiv(one, code.fadd(one, exp))
        for test, bound, limit in ((">", _LARGEST_EXPONENT, 1), ("<", -_LARGEST_EXPONENT, 0)):
            beyond = code.fcmp_ordered(test, self.vector, self._operand(bound))
            result = code.select(beyond, self._operand(limit), result)
        return Lanes(code, result)

    def _operand(self, other: Lanes | float) -> Any:
        type = self.vector.type
        return other.vector if isinstance(other, Lanes) else type([FLOAT(float(other))] * type.count)


def evaluate(formula: Callable[..., Any], *inputs: np.ndarray) -> np.ndarray:
    """Apply `formula`, a function of `Lanes`, to float32 arrays that broadcast together."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    arrays = [np.asarray(x if x.shape == shape else np.broadcast_to(x, shape), order="C") for x in inputs]
    result = np.empty(shape, np.float32)
    _kernel(formula, len(inputs))(result.size, *(x.ctypes.data for x in (result, *arrays)))
    return result


@cache
def _kernel(formula: Callable[..., Lanes], arity: int) -> Any:
    code = Function(SIZE, *[FLOATS] * (1 + arity))
    count, target, *sources = code.arguments
    index = SIZE(0)
    for lanes in (4 * vector_lanes(), 1):  # Several vectors hide the latency of a long formula. Then what is left.
        with code.loop(index, count, lanes) as (index, _):
            code.write(formula(*(Lanes(code, code.read(x, index, lanes)) for x in sources)).vector, target, index)
    return code.compile()
