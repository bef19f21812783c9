"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipusim.ops.arithmetic import power
from ipusim.ops.elementwise import Abs, Equal, Sign, where, widened
from ipusim.ops.indexing import gather_elements
from ipusim.ops.logic import GreaterOrEqual, IsNaN, LessOrEqual, Not, Or
from ipusim.ops.padding import pad
from ipusim.ops.reduction import (
    ArgMax,
    ArgMedian,
    ArgMin,
    CumSum,
    ReduceL2,
    ReduceLogSumExp,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceProd,
    locate,
    reduce,
)
from ipusim.ops.shape import reduce_sum
from ipusim.ops.slicing import sliced
from ipusim.ops.softmax import LogSoftmax, Softmax
from ipusim.ops.sorting import Bucketize, TopK
from ipusim.ops.special import LogCumSumExp
from ipusim.types import BOOL, FLOAT32, INT32, Shape, is_float
from ipusim.value import Value, constant
from poptorch._aten.registry import Call, as_value, axes_of, axis_of, converts, with_axis
from poptorch._aten.slopes import is_zero, with_slopes

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "logsumexp": ReduceLogSumExp,
    "mean": ReduceMean,
    "prod": ReduceProd,
}


def _ordered(x: Value) -> Value:
    return with_axis(x.astype(INT32) if x.dtype == BOOL else x)


@converts("sum")
def _sum(c: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduce_sum(_ordered(c.cast(x)), axes_of(with_axis(x), dim))


@converts("logsumexp mean prod")
def _reduce(c: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduce(_REDUCTIONS[c.name], _ordered(c.cast(x)), axes_of(with_axis(x), dim))


@converts("amax amin max.default min.default")
def _peak(c: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _shared_peak(c, ReduceMax if "max" in c.name else ReduceMin, _ordered(x), axes_of(with_axis(x), dim))


def _shared_peak(c: Call, op: type[ReduceMax], x: Value, axes: Shape) -> Value:
    return _shared(c, reduce(op, x, axes, keepdims=True), x, axes)


def _shared(c: Call, y: Value, x: Value, axes: Shape) -> Value:
    """Return `y`, which was chosen from `x` along `axes`. The elements that equal it share its gradient."""
    if not c.needs_gradient:
        return y
    winners = Or()(Equal()(x, y), IsNaN()(x)).astype(FLOAT32)
    return with_slopes(y, (x, winners / reduce_sum(winners, axes, keepdims=True)))


@converts("any all")
def _any(c: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    flags = with_axis(x.astype(BOOL))
    axes = () if dim == [] else axes_of(flags, dim)
    found = reduce_sum((flags if c.name == "any" else Not()(flags)).astype(INT32), axes) > 0
    return found if c.name == "any" else Not()(found)


@converts("argmax argmin")
def _position(c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = _ordered(x.reshape((x.type.size,)) if dim is None else x)
    return (ArgMax if c.name == "argmax" else ArgMin)(axis_of(x, dim or 0))(x)


@converts("max.dim min.dim")
def _extreme(c: Call, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    x, axis = _ordered(x), axis_of(x, dim)
    indices = locate((ArgMax if c.name == "max" else ArgMin)(axis), x, keepdims=True)
    return gather_elements(x, indices, axis), indices


@converts("median")
def _median(c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    """The median of a line with a NaN is its first NaN."""
    x, axis = _ordered(x.reshape((x.type.size,)) if dim is None else x), axis_of(x, dim or 0)
    indices = locate(ArgMedian(axis), x, keepdims=True)
    if is_float(x.dtype):
        first_nan = locate(ArgMax(axis), x, keepdims=True)
        indices = where(IsNaN()(gather_elements(x, first_nan, axis)), first_nan, indices)
    y = gather_elements(x, indices, axis)
    return (_shared(c, y, x, (0,)) if dim is None else y), indices


@converts("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(c: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Value, Value]:
    x = with_axis(widened(x))
    axes = axes_of(x, dim)
    mean = reduce(ReduceMean, x, axes, keepdims=True)
    freedom = max(math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction), 0)
    centred = x - mean
    if c.name.startswith("std"):  # Unlike a square root, this norm has a gradient at 0.
        return reduce(ReduceL2, centred, axes) / math.sqrt(freedom), mean
    return reduce_sum(centred * centred, axes) / freedom, mean


@converts("linalg_vector_norm")
def _norm(c: Call, x: Value, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x = with_axis(widened(c.cast(x)))
    axes = axes_of(x, dim)
    if order == 2:
        return reduce(ReduceL2, x, axes)
    if order == 0:
        return reduce_sum(Not()(is_zero(x)).astype(x.dtype), axes)
    if math.isinf(order):
        return _shared_peak(c, ReduceMax if order > 0 else ReduceMin, Abs()(x), axes)
    y = power(reduce_sum(power(Abs()(x), order), axes, keepdims=True), 1 / order)
    if order == 1 or not c.needs_gradient:
        return y
    return with_slopes(y, (x, where(Or()(is_zero(x), is_zero(y)), 0, Sign()(x) * power(Abs()(x) / y, order - 1))))


@converts("_cdist_forward")
def _distances(c: Call, a: Value, b: Value, order: float, mode: Any = None) -> Value:
    rows, columns = a.reshape((*a.shape[:-1], 1, a.shape[-1])), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    if order != math.inf:
        return _norm(c, rows - columns, order, -1)
    gaps = Abs()(rows - columns)  # Unlike in a norm, each of the largest gets the whole gradient.
    return reduce(ReduceMax, gaps, (gaps.rank - 1,))


@converts("cumsum")
def _cumulative_sum(c: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    return CumSum(axis_of(x, dim))(with_axis(c.cast(x)))


@converts("logcumsumexp _logcumsumexp")
def _cumulative_log_sum_exp(c: Call, x: Value, dim: int) -> Value:
    return LogCumSumExp(axis_of(x, dim))(with_axis(x))


@converts("cumprod")
def _cumulative_product(c: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    """Each round doubles the number of factors in every element."""
    x, axis = with_axis(widened(c.cast(x))), axis_of(x, dim)
    for round in range((x.shape[axis] - 1).bit_length()):
        x = x * pad(x, [(2**round, -(2**round)) if i == axis else (0, 0) for i in range(x.rank)], value=1)
    return x


@converts("cummax cummin")
def _cumulative_extreme(c: Call, x: Value, dim: int) -> tuple[Value, Value]:
    """Each round doubles how far back every element has looked. Of equal values, or of NaNs, the last counts."""
    x, axis = _ordered(x), axis_of(x, dim)
    length, shape = x.shape[axis], [-1 if i == axis else 1 for i in range(x.rank)]
    best = x
    indices = constant(np.ascontiguousarray(np.broadcast_to(np.arange(length, dtype=INT32).reshape(shape), x.shape)))
    for round in range((length - 1).bit_length()):
        widths = [(2**round, 0) if i == axis else (0, 0) for i in range(x.rank)]
        earlier, where_from = (pad(pad(v, widths, "edge"), [(0, -a) for a, _ in widths]) for v in (best, indices))
        wins = Not()(Or()(IsNaN()(best), (LessOrEqual if c.name == "cummax" else GreaterOrEqual)()(earlier, best)))
        best, indices = where(wins, earlier, best), where(wins, where_from, indices)
    return best, indices


@converts("_softmax _log_softmax")
def _softmax(c: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return (Softmax if c.name == "_softmax" else LogSoftmax)(axis_of(x, dim))(with_axis(c.cast(x)))


@converts("_safe_softmax")
def _safe_softmax(c: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    """A line that holds only minus infinity gives zeros, and no NaN reaches its gradient."""
    x, axis = with_axis(c.cast(x)), axis_of(x, dim)
    alive = Not()(Equal()(reduce(ReduceMax, x, (axis,), keepdims=True), x.lift(-math.inf)))
    return where(alive, Softmax(axis)(where(alive, x, 0)), 0)


@converts("topk")
def _top_k(c: Call, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Value]:
    return TopK(k, axis_of(x, dim), largest).apply(_ordered(x))


@converts("sort")
def _sort(c: Call, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Sequence[Value]:
    return _top_k(c, x, with_axis(x).shape[dim], dim, descending)


@converts("kthvalue")
def _kth_value(c: Call, x: Value, k: int, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return [sliced(y, {axis_of(x, dim): slice(k - 1, k)}) for y in _top_k(c, x, k, dim, largest=False)]


@converts("bucketize")
def _bucketize(c: Call, x: Any, boundaries: Value, out_int32: bool = False, right: bool = False) -> Value:
    dtype = c.operands_dtype
    return Bucketize(right)(as_value(x, dtype), boundaries.astype(dtype))


@converts("searchsorted")
def _search_sorted(
    c: Call, lines: Value, x: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Value:
    """The number of smaller elements does not depend on their order, so `sorter` is not needed."""
    dtype = c.operands_dtype
    x, lines, right = as_value(x, dtype), lines.astype(dtype), right or side == "right"
    if lines.rank == 1 and sorter is None:
        return Bucketize(right)(x, lines)
    x, lines = x.reshape((*x.shape, 1)), lines.reshape((*lines.shape[:-1], 1, lines.shape[-1]))
    below = Not()(lines > x) if right else lines < x
    return reduce_sum(below.astype(INT32), (below.rank - 1,))
