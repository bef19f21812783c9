"""Sums of products in which both factors vary along the last axis, as in a depthwise convolution."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.kernels import DEPTH, THREADED_ELEMENTS
from ipusim.kernels.axes import Axis, offsets, steps_of
from ipusim.kernels.calls import KERNEL, KernelCall, Shares, threads_for
from ipusim.kernels.jit import FLOAT, SIZE, Function, compiled_once, vector_lanes
from ipusim.types import Shape

_LANES = vector_lanes()
_HEIGHT = 4  # Independent sums hide the latency of an addition.


def multiply_lanes(a: np.ndarray, b: np.ndarray, out: np.ndarray, terms: int) -> None:
    """Set `out[..., j]` to the sum of `a[..., *k, j] * b[..., *k, j]` over the `terms` axes of k.

    The leading axes are as many in all three, and broadcast. The arrays are float32, not empty, and contiguous along
    their last axis. Terms are added as the matrix product adds them.
    """
    threads = threads_for(out.size * math.prod(a.shape[-terms - 1 : -1]) // 4, THREADED_ELEMENTS)
    _plan(tuple((x.shape, x.strides) for x in (out, a, b)), threads).run(out, a, b)


@lru_cache(maxsize=256)
def _plan(layouts: tuple[tuple[Shape, Shape], ...], threads: int) -> Shares:
    (*leading, columns), steps = layouts[0][0], [steps_of(*layout) for layout in layouts]
    rows = offsets([Axis(length, strides) for length, strides in zip(leading, zip(*steps))], 3)
    rows = np.pad(rows, ((0, -len(rows) % _HEIGHT), (0, 0)), "edge")
    terms = offsets([Axis(*axis) for axis in zip(layouts[1][0], zip(*steps[1:]))][len(leading) : -1], 2)
    parts = (rows[first : first + part.length] for first, part in Axis(len(rows), ()).parts(threads, _HEIGHT))
    return Shares([KernelCall(_kernel(), x, len(x), terms, len(terms), columns) for x in parts], outputs=1, inputs=2)


@compiled_once
def _kernel() -> Any:
    code = Function(*KERNEL)
    rows, row_count, terms, term_count, columns = (code.item(code.arguments[0], SIZE(i)) for i in range(5))
    operands, zeros = (
        [code.item(code.arguments[1], SIZE(i)) for i in range(3)],
        [ir.VectorType(FLOAT, _LANES)(None)] * _HEIGHT,
    )
    with (
        code.loop(SIZE(0), row_count, _HEIGHT) as (top, _),
        code.pieces(SIZE(0), columns, SIZE(_LANES)) as (left, right),
    ):
        mask = code.mask(code.sub(right, left), _LANES)
        outs, a, b = (
            [code.gep(x, [code.add(left, code.entry(rows, code.add(top, SIZE(i)), which, 3))]) for i in range(_HEIGHT)]
            for which, x in enumerate(operands)
        )
        with code.loop(SIZE(0), code.add(term_count, SIZE(DEPTH - 1)), DEPTH, zeros) as (first, totals):
            with code.loop(first, code.least(code.add(first, SIZE(DEPTH)), term_count), carried=zeros) as (k, sums):
                steps = [code.entry(terms, k, which, 2) for which in range(2)]
                for i in range(_HEIGHT):
                    factors = (code.read(x[i], step, _LANES, mask) for x, step in zip((a, b), steps))
                    sums[i] = code.multiply_add(next(factors), next(factors), sums[i])
            totals[:] = map(code.fadd, totals, sums)
        for total, out in zip(totals, outs):
            code.write(total, out, SIZE(0), mask)
    return code.compile()
