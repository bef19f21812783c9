"""Running a formula of `Lanes` over float32 arrays, a line at a time, while that line is in the nearest cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ipusim.kernels import THREADED_ELEMENTS, constant
from ipusim.kernels.axes import Axis, merged, offsets, steps_of
from ipusim.kernels.calls import KERNEL, KernelCall, Shares, threads_for
from ipusim.kernels.jit import SIZE, compiled_once
from ipusim.kernels.lanes import Lanes, LineFunction, Operand
from ipusim.kernels.terms import unchanged
from ipusim.types import Shape


def evaluate(formula: Callable[..., Any], *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Apply an elementwise `formula` to arrays that broadcast together. `out` may be one of them."""
    if out is None:
        out = np.empty(np.broadcast(*inputs).shape, np.float32)
    _run(_storing(formula), [out], inputs, elementwise=True)
    return out


def for_each_line(formula: Callable[..., None], outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> None:
    """Call `formula(*outputs, *inputs)` on each line along the last axis of C-contiguous arrays that broadcast.

    An output that is broadcast along other axes sees their lines in order, so it can add them up.
    """
    _run(formula, outputs, inputs, elementwise=False)


def assign(target: np.ndarray, source: np.ndarray | float) -> None:
    """`target[...] = source`, as a kernel, so that a routine can record it."""
    evaluate(
        unchanged, np.asarray(source, np.float32) if isinstance(source, np.ndarray) else constant(source), out=target
    )


def _run(formula: Any, outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray], elementwise: bool) -> None:
    arrays = (*outputs, *inputs)
    if not outputs[0].size:
        return
    threads = threads_for(max([x.size for x in arrays]), THREADED_ELEMENTS)
    _plan(formula, tuple([(x.shape, x.strides) for x in arrays]), len(outputs), elementwise, threads).run(*arrays)


@cache
def _storing(formula: Callable[..., Lanes]) -> Callable[..., None]:
    return lambda out, *inputs: out.store(formula(*inputs))


@lru_cache(maxsize=1024)
def _plan(
    formula: Any, layouts: tuple[tuple[Shape, Shape], ...], outputs: int, elementwise: bool, threads: int
) -> Shares:
    shape = np.broadcast_shapes((1,), *(own for own, _ in layouts))
    steps = [(0,) * (len(shape) - len(own)) + steps_of(own, strides) for own, strides in layouts]
    axes, unit = [Axis(length, strides) for length, strides in zip(shape, zip(*steps))], Axis(1, (0,) * len(layouts))
    axes = [unit, unit, *(merged(axes) if elementwise else [*merged(axes[:-1]), axes[-1]])]
    if not set(axes[-1].strides) <= {0, 1}:  # If the last axis is not contiguous, treat each element as a line.
        axes.append(unit)
    kernel, calls = _kernel(formula, tuple(map(bool, axes[-1].strides))), []
    independent = [i for i in range(len(axes) - (not elementwise)) if all(axes[i].strides[:outputs])]
    cut = min(independent, key=lambda i: -(-axes[i].length // threads) / axes[i].length, default=0)
    for first, part in axes[cut].parts(threads):
        axes[cut] = part
        *outer, lines, line = axes
        starts = offsets(outer, len(layouts)) + np.multiply(first, part.strides)
        calls.append(KernelCall(kernel, starts, len(starts), lines.length, line.length, *lines.strides))
    return Shares(calls, outputs, len(layouts) - outputs)


@compiled_once
def _kernel(formula: Callable[..., None], varies: tuple[bool, ...]) -> Any:
    code = LineFunction(*KERNEL)
    fields, arrays = code.arguments[0], [code.item(code.arguments[1], SIZE(i)) for i in range(len(varies))]
    table, count, lines, code.length, *strides = (code.item(fields, SIZE(i)) for i in range(4 + len(varies)))
    with code.loop(SIZE(0), count) as (index, _):
        starts = [code.gep(x, [code.entry(table, index, i, len(arrays))]) for i, x in enumerate(arrays)]
        with code.loop(SIZE(0), lines) as (line, _):
            places = (code.gep(start, [code.mul(line, stride)]) for start, stride in zip(starts, strides))
            formula(*(Operand(code, place, along) for place, along in zip(places, varies)))
    return code.compile()
