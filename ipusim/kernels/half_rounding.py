"""Rounding float32 to the values of float16.

Every float16 op ends with it. NumPy's cast, and the same steps as ufuncs, each cost several times as much as most ops.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.formats import HALF_MAX, Overflow
from ipusim.kernels.calls import KERNEL, Call, Shares
from ipusim.kernels.jit import FLOAT, SIZE, Function, compiled_once, vector_lanes


def round_to_half(x: np.ndarray, overflow: Overflow) -> np.ndarray:
    x = np.asarray(x, np.float32, order="C")
    rounded = np.empty_like(x)
    _plan(x.size, overflow).run(rounded, x)
    return rounded


def overflow_value(overflow: Overflow) -> float:
    return HALF_MAX if overflow == "clip" else math.nan


@lru_cache(maxsize=1024)
def _plan(count: int, overflow: Overflow) -> Shares:
    return Shares([Call(_kernel(overflow), count)], outputs=1, inputs=1)


@compiled_once
def _kernel(policy: Overflow) -> Any:
    code, overflow = Function(*KERNEL), FLOAT(overflow_value(policy))
    count, (target, source) = code.load(code.arguments[0]), (code.item(code.arguments[1], SIZE(i)) for i in range(2))
    index = SIZE(0)
    for lanes in (vector_lanes(), 1):  # Whole vectors, then what is left.
        with code.loop(index, count, lanes) as (index, _):
            code.write(emit_rounding(code, code.read(source, index, lanes), overflow), target, index)
    return code.compile()


def emit_rounding(code: Function, x: ir.Value, overflow: ir.Value) -> ir.Value:
    """Round a vector. A finite value beyond the range becomes the scalar `overflow`, with its own sign."""
    floats, lanes = x.type, x.type.count
    words = ir.VectorType(ir.IntType(32), lanes)

    def masked(mask: int) -> ir.Value:
        return code.and_(code.bitcast(x, words), words([mask] * lanes))

    def number(value: float) -> ir.Value:
        return floats([value] * lanes)

    magnitude, binade = (code.bitcast(masked(mask), floats) for mask in (0x7FFFFFFF, 0x7F800000))
    binade = code.select(code.fcmp_ordered(">", binade, number(2.0**-14)), binade, number(2.0**-14))  # Subnormals.
    binade = code.select(code.fcmp_ordered("<", binade, number(2.0**15)), binade, number(2.0**15))
    # Adding 2**13 times the binade leaves float16's 10 bits of mantissa, so float32's own rounding does the work.
    shift = code.fmul(binade, number(2.0**13))
    rounded = code.fsub(code.fadd(magnitude, shift), shift)
    beyond = code.fcmp_ordered(">", rounded, number(HALF_MAX))
    finite = code.fcmp_ordered("<", magnitude, number(math.inf))
    rounded = code.select(code.and_(beyond, finite), code.splat(overflow, lanes), rounded)
    return code.bitcast(code.or_(code.bitcast(rounded, words), masked(-0x80000000)), floats)
