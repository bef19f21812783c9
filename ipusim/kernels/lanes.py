"""The values in which formulas are written: a line of float32, as arithmetic on vectors that is yet to be emitted.

Arithmetic builds an expression. A reduction or a store writes the loop that evaluates it along the line, so a formula
makes one pass for each of those, where NumPy makes one for each operation. Basic arithmetic rounds as NumPy's does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.formats import Overflow
from ipusim.kernels.jit import FLOAT, SIZE, WORD, Function, vector_lanes
from ipusim.kernels.noise import MIXING
from ipusim.kernels.rounding import emit_rounding, emit_stochastic_rounding

_LANES = vector_lanes()
_UNROLLED = 4 * _LANES  # Several vectors hide the latency of a long formula.
_LARGEST_EXPONENT = 87.0
# These add up to ln 2. The first has few bits, so its product with a whole number is exact.
_LN2_PARTS = (0.693359375, -2.12194440e-4)
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)
_ROUNDER = 1.5 * 2**23  # Adding this rounds a float32 to a whole number, which can be read from its low bits.


class LineFunction(Function):
    length: Any
    """Of the line that the code being written works on."""


class _Place:
    """One step of a loop along the line, and the values that have been emitted in it."""

    def __init__(self, index: Any, lanes: int, mask: Any = None) -> None:
        self.index, self.lanes, self.mask = index, lanes, mask
        self.emitted: dict[Lanes, Any] = {}


class Lanes:
    def __init__(self, code: LineFunction, vector: Any, operands: Sequence[Lanes] = ()) -> None:
        """`vector` emits the value from a place and its operands there. For a uniform value, it is one lane of that."""
        self.code = code
        self.vector = vector
        self.operands = operands

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._apply(self.code.fadd, self, other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._apply(self.code.fsub, self, other)

    def __rsub__(self, other: float) -> Lanes:
        return self._apply(self.code.fsub, other, self)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._apply(self.code.fmul, self, other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._apply(self.code.fdiv, self, other)

    def __rtruediv__(self, other: float) -> Lanes:
        return self._apply(self.code.fdiv, other, self)

    def __neg__(self) -> Lanes:
        return self._apply(self.code.fneg, self)

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self.compared("<", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self.compared(">", other)

    def compared(self, relation: str, other: Lanes | float) -> Lanes:
        """`choose` takes the result. It is false for a NaN."""
        return self._apply(lambda a, b: self.code.fcmp_ordered(relation, a, b), self, other)

    def is_zero(self) -> Lanes:
        return self.compared("==", 0)

    def choose(self, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
        """For the result of a comparison."""
        return self._apply(self.code.select, self, then, otherwise)

    def sqrt(self) -> Lanes:
        return self._apply(lambda x: self.code.intrinsic(f"sqrt.v{x.type.count}f32", x.type, x), self)

    def rounded(self, dtype: np.dtype, overflow: Overflow) -> Lanes:
        return self._apply(lambda x: emit_rounding(self.code, x, dtype, overflow), self)

    def rounded_stochastically(self, noise: Lanes, dtype: np.dtype, overflow: Overflow) -> Lanes:
        return self._apply(lambda x, u: emit_stochastic_rounding(self.code, x, u, dtype, overflow), self, noise)

    def __xor__(self, other: Lanes) -> Lanes:
        """Of the two values' bits."""
        code = self.code
        return self._apply(lambda a, b: code.bitcast(code.xor(_words(code, a), _words(code, b)), a.type), self, other)

    def hashes_to_at_least(self, threshold: int) -> Lanes:
        """Compare `noise.mixed` of this value's bits with an unsigned number. `choose` takes the result."""
        code = self.code

        def emit(x: Any) -> Any:
            word = _words(code, x)
            for shift, factor in MIXING:
                word = code.xor(word, code.lshr(word, word.type([shift] * word.type.count)))
                word = code.mul(word, word.type([factor] * word.type.count))
            return code.icmp_unsigned(">=", word, word.type([threshold] * word.type.count))

        return self._apply(emit, self)

    def exp(self) -> Lanes:
        """0 below -87 and infinite above 87, a little short of float32's range."""
        # With x = n ln 2 + r, exp(x) is 2**n times a short series in r.
        shifted = self._times_plus(1 / math.log(2), _ROUNDER)
        n = shifted - _ROUNDER
        r = n._times_plus(-_LN2_PARTS[1], n._times_plus(-_LN2_PARTS[0], self))
        series: Lanes | float = 1 / math.factorial(7)
        for power in range(6, -1, -1):
            series = r._times_plus(series, 1 / math.factorial(power))
        result = self._apply(self._power_of_two, shifted) * series
        return (self > _LARGEST_EXPONENT).choose(math.inf, (self < -_LARGEST_EXPONENT).choose(0, result))

    def sigmoid(self) -> Lanes:
        return 1 / ((-self).exp() + 1)

    def tanh(self) -> Lanes:
        """Near 0 the usual quotient would lose its relative precision, so a series takes over."""
        square = self * self
        series: Lanes | float = _TANH_SERIES[-1]
        for coefficient in _TANH_SERIES[-2::-1]:
            series = square._times_plus(series, coefficient)
        return (square < 0.16).choose(self * series, 1 - 2 / ((self * 2).exp() + 1))

    def log(self) -> Lanes:
        """It calls the C library for each lane, so it suits only a value that is uniform along the line."""
        return self._apply(lambda x: self.code.intrinsic(f"log.v{x.type.count}f32", x.type, x), self)

    def to_the(self, exponent: Lanes) -> Lanes:
        """As `log`, it calls the C library for each lane."""
        code = self.code

        def emit(*operands: Any) -> Any:
            wide = ir.VectorType(ir.DoubleType(), operands[0].type.count)
            power = code.intrinsic(f"pow.v{wide.count}f64", wide, *(code.fpext(x, wide) for x in operands))
            return code.fptrunc(power, operands[0].type)

        return self._apply(emit, self, exponent)

    def sum(self) -> Lanes:
        return self._reduce(self.code.fadd, 0)

    def mean(self) -> Lanes:
        return self.sum() / Lanes(self.code, self.code.splat(self.code.sitofp(self.code.length, FLOAT), 1))

    def max(self) -> Lanes:
        """NaNs are passed over."""
        return self._reduce(lambda a, b: self.code.select(self.code.fcmp_ordered(">", b, a), b, a), -math.inf)

    def vector_at(self, index: Any) -> Any:
        """Emit one whole vector of the value. Its operands say what `index` means."""
        return self._at(_Place(index, _LANES))

    def _times_plus(self, factor: Lanes | float, term: Lanes | float) -> Lanes:
        return self._apply(self.code.multiply_add, self, factor, term)

    def _power_of_two(self, shifted: Any) -> Any:
        code, words = self.code, ir.VectorType(WORD, shifted.type.count)
        biased = code.add(code.bitcast(shifted, words), words([127] * words.count))
        return code.bitcast(code.shl(biased, words([23] * words.count)), shifted.type)

    def _apply(self, emit: Callable[..., Any], *operands: Lanes | float) -> Lanes:
        values = [x if isinstance(x, Lanes) else Lanes(self.code, _constant(x, 1)) for x in operands]
        if any(callable(x.vector) for x in values):
            return Lanes(self.code, lambda place, *vectors: emit(*vectors), values)
        return Lanes(self.code, emit(*(x.vector for x in values)))

    def _at(self, place: _Place) -> Any:
        waiting = [self]  # A long chain of ops is deeper than Python's stack.
        while waiting:
            if missing := [x for x in waiting[-1].operands if x not in place.emitted]:
                waiting.append(missing[0])
            elif callable((value := waiting.pop()).vector):
                place.emitted[value] = value.vector(place, *(place.emitted[x] for x in value.operands))
            else:
                place.emitted[value] = self.code.shuffle(value.vector, value.vector, [0] * place.lanes)
        return place.emitted[self]

    def _reduce(self, combine: Callable[[Any, Any], Any], neutral: float) -> Lanes:
        code = self.code

        def halved(vector: Any, lanes: int) -> Any:
            while (half := vector.type.count // 2) >= lanes:
                vector = combine(*(code.shuffle(vector, vector, range(first, first + half)) for first in (0, half)))
            return vector

        with code.loop(SIZE(0), code.length, _UNROLLED, [_constant(neutral, _UNROLLED)]) as (index, total):
            total[0] = combine(total[0], self._at(_Place(index, _UNROLLED)))
        with code.loop(index, _padded_length(code), _LANES, [halved(total[0], _LANES)]) as (index, total):
            place = _last_place(code, index)
            total[0] = combine(total[0], code.select(place.mask, self._at(place), _constant(neutral, _LANES)))
        return Lanes(code, halved(total[0], 1))


class Operand(Lanes):
    """A line in memory, or one number that stands for a whole line."""

    def __init__(self, code: LineFunction, start: Any, varies: bool) -> None:
        def read(place: _Place) -> Any:
            return code.read(start, place.index, place.lanes, place.mask)

        super().__init__(code, read if varies else code.read(start, SIZE(0), 1))
        self.start = start

    def store(self, value: Lanes) -> None:
        """Expressions in this line see the new values from now on."""
        code = self.code
        if not callable(self.vector):  # Then `value` is uniform too, or the line is one element long.
            code.write(value._at(_Place(SIZE(0), 1)), self.start, SIZE(0))
            self.vector = code.read(self.start, SIZE(0), 1)
            return
        with code.loop(SIZE(0), code.length, _UNROLLED) as (index, _):
            code.write(value._at(_Place(index, _UNROLLED)), self.start, index)
        with code.loop(index, _padded_length(code), _LANES) as (index, _):
            place = _last_place(code, index)
            code.write(value._at(place), self.start, index, place.mask)


def _words(code: Function, x: Any) -> Any:
    return code.bitcast(x, ir.VectorType(WORD, x.type.count))


def _constant(value: float, lanes: int) -> Any:
    return ir.VectorType(FLOAT, lanes)([FLOAT(float(value))] * lanes)


def _padded_length(code: LineFunction) -> Any:
    return code.add(code.length, SIZE(_LANES - 1))


def _last_place(code: LineFunction, index: Any) -> _Place:
    return _Place(index, _LANES, code.mask(code.sub(code.length, index), _LANES))
