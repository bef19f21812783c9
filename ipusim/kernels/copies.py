"""Copying float32 views, transposed ones included."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ipusim.kernels import THREADED_ELEMENTS
from ipusim.kernels.axes import Axis, merged, offsets, steps_of
from ipusim.kernels.calls import KERNEL, KernelCall, Shares, threads_for
from ipusim.kernels.formulas import assign
from ipusim.kernels.jit import SIZE, Function, compiled_once, vector_lanes
from ipusim.types import FLOAT32, Shape

_SQUARE = min(vector_lanes(), 8)
_BAND = 64  # The columns that are finished together, so that each line of the source is read while it is in cache.


def copied(view: np.ndarray) -> np.ndarray:
    """Return a new C-ordered array with the view's values."""
    result = np.empty(view.shape, FLOAT32)
    if shares := _transposing(view.shape, view.strides, threads_for(view.size, THREADED_ELEMENTS)):
        shares.run(result, view)
    else:
        assign(result, view)
    return result


@lru_cache(maxsize=1024)
def _transposing(shape: Shape, strides: Shape, threads: int) -> Shares | None:
    """Return None unless the view is contiguous along another axis than the last."""
    own = steps_of(shape, np.empty(shape, FLOAT32).strides)
    *outer, columns = merged(
        [Axis(length, steps) for length, steps in zip(shape, zip(own, steps_of(shape, strides)))]
    ) or [Axis(1, (1, 1))]
    if columns.strides[1] in (0, 1) or not (lines := next((x for x in outer if x.strides[1] == 1), None)):
        return None
    outer.remove(lines)
    table, calls = offsets(outer, 2), []
    if len(table) >= threads:
        parts = [(table[first : first + part.length], lines) for first, part in Axis(len(table), ()).parts(threads)]
    else:
        parts = [(table + np.multiply(first, lines.strides), part) for first, part in lines.parts(threads, _SQUARE)]
    for starts, part in parts:
        calls.append(
            KernelCall(
                _kernel(), starts, len(starts), part.length, columns.length, lines.strides[0], columns.strides[1]
            )
        )
    return Shares(calls, outputs=1, inputs=1)


@compiled_once
def _kernel() -> Any:
    """Turn a square at a time. Lines and columns beyond the last repeat it, and the true one is written last."""
    code = Function(*KERNEL)
    table, count, lines, columns, line_step, column_step = (code.item(code.arguments[0], SIZE(i)) for i in range(6))

    def places(base: Any, first: Any, stop: Any, step: Any) -> list[Any]:
        numbers = (code.least(code.add(first, SIZE(i)), code.sub(stop, SIZE(1))) for i in range(_SQUARE))
        return [code.gep(base, [code.mul(number, step)]) for number in numbers]

    with code.loop(SIZE(0), count) as (index, _):
        target, source = (
            code.gep(code.item(code.arguments[1], SIZE(i)), [code.entry(table, index, i, 2)]) for i in range(2)
        )
        with (
            code.pieces(SIZE(0), columns, SIZE(_BAND)) as band,
            code.pieces(SIZE(0), lines, SIZE(_SQUARE)) as (top, bottom),
        ):
            targets, down = places(target, top, bottom, line_step), code.mask(code.sub(bottom, top), _SQUARE)
            with code.pieces(*band, SIZE(_SQUARE)) as (left, right):
                square = [code.read(x, top, _SQUARE, down) for x in places(source, left, right, column_step)]
                across = code.mask(code.sub(right, left), _SQUARE)
                for vector, place in reversed(list(zip(code.transposed(square), targets))):
                    code.write(vector, place, left, across)
    return code.compile()
