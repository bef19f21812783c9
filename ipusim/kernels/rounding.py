"""Rounding float32 to the values of a narrower format, to the nearest or stochastically.

Every 16-bit op ends with it. NumPy's cast, and the same steps as ufuncs, each cost several times as much as most ops.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.formats import Overflow
from ipusim.kernels.calls import KERNEL, KernelCall, Shares
from ipusim.kernels.jit import SIZE, WORD, Function, compiled_once, converts_halves, vector_lanes
from ipusim.types import BFLOAT16, FLOAT16, FORMATS

_SIGN, _EXPONENT, _MAGNITUDE = -0x80000000, 0x7F800000, 0x7FFFFFFF
_MANTISSA_BITS = 23


def rounded(x: np.ndarray, dtype: np.dtype, overflow: Overflow) -> np.ndarray:
    """Return a new float32 array, whose values are the nearest ones of `dtype`."""
    x = np.asarray(x, np.float32, order="C")
    result = np.empty_like(x)
    _plan(x.size, dtype, overflow).run(result, x)
    return result


@lru_cache(maxsize=1024)
def _plan(count: int, dtype: np.dtype, overflow: Overflow) -> Shares:
    return Shares([KernelCall(_kernel(dtype, overflow), count)], outputs=1, inputs=1)


@compiled_once
def _kernel(dtype: np.dtype, overflow: Overflow) -> Any:
    code = Function(*KERNEL)
    count, (target, source) = code.load(code.arguments[0]), (code.item(code.arguments[1], SIZE(i)) for i in range(2))
    index = SIZE(0)
    for lanes in (vector_lanes(), 1):  # Whole vectors, then what is left.
        with code.loop(index, count, lanes) as (index, _):
            code.write(emit_rounding(code, code.read(source, index, lanes), dtype, overflow), target, index)
    return code.compile()


def emit_rounding(code: Function, x: Any, dtype: np.dtype, overflow: Overflow) -> Any:
    """Round a vector to the nearest values of `dtype`, ties to even."""
    if dtype == BFLOAT16:  # The upper half of a float32.
        bits = _bits(code, x)
        is_odd = code.and_(code.lshr(bits, _like(bits, 16)), _like(bits, 1))
        return _upper_half(code, x, code.add(is_odd, _like(bits, 0x7FFF)))
    if dtype == FLOAT16 and converts_halves():
        nearest = code.fpext(code.fptrunc(x, ir.VectorType(ir.HalfType(), x.type.count)), x.type)
        return nearest if code.assumes_finite else _in_range(code, x, nearest, dtype, overflow)
    nearest = _on_grid(code, x, _binade(code, x, dtype, bounded=True), dtype)
    if not FORMATS[dtype].storage_only:  # What rounds to zero keeps its sign.
        nearest = code.bitcast(code.or_(_bits(code, nearest), _masked(code, x, _SIGN)), x.type)
    return _in_range(code, x, nearest, dtype, overflow)


def emit_stochastic_rounding(code: Function, x: Any, noise: Any, dtype: np.dtype, overflow: Overflow) -> Any:
    """Round a vector up or down, with the probabilities that keep its expected value. `noise` is uniform in [1, 2)."""
    if dtype == BFLOAT16:
        fraction = _masked(code, noise, (1 << _MANTISSA_BITS) - 1)
        return _upper_half(code, x, code.lshr(fraction, _like(fraction, _MANTISSA_BITS - 16)))
    format, is_short = FORMATS[dtype], code.assumes_finite and overflow == "clip"
    binade, spacing = _binade(code, x, dtype, bounded=not is_short), 2.0**-format.mantissa_bits
    shift = code.multiply_add(noise, _like(x, spacing), _like(x, -1.5 * spacing))  # Less than half a step either way.
    result = _on_grid(code, code.multiply_add(shift, binade, x), binade, dtype)
    if not is_short:
        return _in_range(code, x, result, dtype, overflow)
    for comparison, bound in ((">", _like(x, format.largest)), ("<", _like(x, -format.largest))):
        result = code.select(code.fcmp_ordered(comparison, result, bound), bound, result)
    return result


def _binade(code: Function, x: Any, dtype: np.dtype, bounded: bool) -> Any:
    """The power of two that sets the format's spacing at `x`. Unless it is `bounded`, an infinity rounds to NaN."""
    format = FORMATS[dtype]
    binade, least = code.bitcast(_masked(code, x, _EXPONENT), x.type), _like(x, format.smallest_normal)
    binade = code.select(code.fcmp_ordered(">", binade, least), binade, least)
    most = _like(x, 2.0 ** math.floor(math.log2(format.largest)))
    return code.select(code.fcmp_ordered("<", binade, most), binade, most) if bounded else binade


def _on_grid(code: Function, x: Any, binade: Any, dtype: np.dtype) -> Any:
    """Adding a large multiple of the binade pushes the extra bits out, so float32's own rounding does the work."""
    large = 1.5 * 2.0 ** (_MANTISSA_BITS - FORMATS[dtype].mantissa_bits)
    return code.multiply_add(binade, _like(x, -large), code.multiply_add(binade, _like(x, large), x))


def _in_range(code: Function, x: Any, result: Any, dtype: np.dtype, overflow: Overflow) -> Any:
    """Replace a `result` that is too large for the format, unless `x` was an infinity and the format has those."""
    format = FORMATS[dtype]
    magnitude, before = (code.bitcast(_masked(code, value, _MAGNITUDE), x.type) for value in (result, x))
    is_beyond = code.fcmp_ordered(">", magnitude, _like(x, format.largest))
    if not format.storage_only:
        is_beyond = code.and_(is_beyond, code.fcmp_ordered("<", before, _like(x, math.inf)))
    limit = _like(x, format.largest if overflow == "clip" and not format.storage_only else math.nan)
    return code.select(is_beyond, code.bitcast(code.or_(_bits(code, limit), _masked(code, x, _SIGN)), x.type), result)


def _upper_half(code: Function, x: Any, carry: Any) -> Any:
    """Add `carry` to the bits of `x`, and clear the lower 16. That could turn a NaN into a number."""
    result = code.bitcast(code.and_(code.add(_bits(code, x), carry), _like(carry, -0x10000)), x.type)
    return code.select(code.fcmp_ordered("==", x, x), result, _like(x, math.nan))


def _bits(code: Function, x: Any) -> Any:
    return code.bitcast(x, ir.VectorType(WORD, x.type.count))


def _masked(code: Function, x: Any, mask: int) -> Any:
    return code.and_(bits := _bits(code, x), _like(bits, mask))


def _like(vector: Any, value: float) -> Any:
    return vector.type([value] * vector.type.count)
