"""Converting between 16-bit floats and float32. NumPy's casts take one element at a time."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.kernels import THREADED_ELEMENTS
from ipusim.kernels.calls import KERNEL, KernelCall, Shares, threads_for
from ipusim.kernels.jit import FLOAT, SIZE, WORD, Function, compiled_once, converts_halves, vector_lanes
from ipusim.types import FLOAT16, FLOAT32

_SHORT = ir.IntType(16)


def widened(x: np.ndarray) -> np.ndarray:
    """Return float16 or bfloat16 values as a new float32 array."""
    return _converted(x, FLOAT32)


def from_carrier(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return float32 values, which the 16-bit `dtype` holds exactly, as a new array of it."""
    return _converted(x, dtype)


def _converted(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if FLOAT16 in (x.dtype, dtype) and not converts_halves():
        return x.astype(dtype)
    result = np.empty(x.shape, dtype)
    _plan(x.size, x.dtype, dtype, threads_for(x.size, THREADED_ELEMENTS)).run(result, np.ascontiguousarray(x))
    return result


@lru_cache(maxsize=1024)
def _plan(count: int, source: np.dtype, target: np.dtype, threads: int) -> Shares:
    bounds = [count * share // threads for share in range(threads + 1)]
    return Shares([KernelCall(_kernel(source, target), *ends) for ends in pairwise(bounds)], outputs=1, inputs=1)


@compiled_once
def _kernel(source: np.dtype, target: np.dtype) -> Any:
    code = Function(*KERNEL)
    index, stop = (code.item(code.arguments[0], SIZE(i)) for i in range(2))
    results, values = (code.item(code.arguments[1], SIZE(i)) for i in range(2))
    for lanes in (vector_lanes(), 1):  # Whole vectors, then what is left.
        floats, words, halves, shorts = (ir.VectorType(x, lanes) for x in (FLOAT, WORD, ir.HalfType(), _SHORT))
        shift = words([16] * lanes)
        with code.loop(index, stop, lanes) as (index, _):
            base = code.bitcast(values if target == FLOAT32 else results, _SHORT.as_pointer())
            packed = code.bitcast(code.gep(base, [index]), shorts.as_pointer())
            if source == FLOAT16:
                code.write(code.fpext(code.bitcast(code.load(packed, align=2), halves), floats), results, index)
            elif target == FLOAT32:
                bits = code.shl(code.zext(code.load(packed, align=2), words), shift)
                code.write(code.bitcast(bits, floats), results, index)
            elif target == FLOAT16:
                code.store(code.bitcast(code.fptrunc(code.read(values, index, lanes), halves), shorts), packed, align=2)
            else:
                bits = code.lshr(code.bitcast(code.read(values, index, lanes), words), shift)
                code.store(code.trunc(bits, shorts), packed, align=2)
    return code.compile()
