"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ipusim.op import Op
from ipusim.ops import reduction
from ipusim.ops.shape import ReduceSum
from ipusim.types import FLOAT32, Shape
from popxl.building import apply
from popxl.ops.utils import handle_negative_axis
from popxl.tensor import Tensor

Axes = int | Iterable[int] | None

__all__ = [
    "argmax",
    "argmin",
    "cumsum",
    "histogram",
    "l1",
    "l2",
    "lamb_square",
    "logsum",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "prod",
    "sum",
    "sumsquare",
]


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Sum over `axis`: one axis, several, or by default all. `keepdims` keeps them with length 1."""
    return _reduce(ReduceSum, t, axis, keepdims)


def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the mean over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceMean, t, axis, keepdims)


def prod(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the product over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceProd, t, axis, keepdims)


def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the largest element over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceMax, t, axis, keepdims)


def min(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the smallest element over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceMin, t, axis, keepdims)


def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of absolute values over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceL1, t, axis, keepdims)


def l2(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the square root of the sum of squares over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceL2, t, axis, keepdims)


def sumsquare(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the sum of squares over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceSumSquare, t, axis, keepdims)


def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `log(sum(t))` over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceLogSum, t, axis, keepdims)


def logsumexp(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(t)))` over `axis`, by default over all axes."""
    return _reduce(reduction.ReduceLogSumExp, t, axis, keepdims)


def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the median over `axis`, by default over all axes. Of two middle elements it is the smaller."""
    return apply(lambda x: reduction.median(x, _axes(t, axis), keepdims)[0], t=t)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the index of the largest element along `dim`."""
    return apply(lambda x: reduction.locate(reduction.ArgMax(handle_negative_axis(t, dim)), x, keepdim), t=t)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Return the index of the smallest element along `dim`."""
    return apply(lambda x: reduction.locate(reduction.ArgMin(handle_negative_axis(t, dim)), x, keepdim), t=t)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """Return the running sums along `dim`. Each includes the element at its own position."""
    return apply(reduction.CumSum(handle_negative_axis(t, dim)), t=t)


def lamb_square(t: Tensor) -> Tensor:
    """The sum of all squares, as a float32 scalar. For a shard, that covers this replica's part only."""
    return apply(lambda x: reduction.reduce(reduction.ReduceSumSquare, x.astype(FLOAT32)), t=t)


def histogram(t: Tensor, levels: Iterable[float], absolute_of_input: bool) -> Tensor:
    """uint32 counts, one more than there are levels. Bin i holds `levels[i - 1] <= t < levels[i]`."""
    return apply(reduction.Histogram(tuple(map(float, levels)), bool(absolute_of_input)), t=t)


def _reduce(op: Callable[[Shape], Op], t: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return apply(lambda x: reduction.reduce(op, x, _axes(t, axis), keepdims), t=t)


def _axes(t: Tensor, axis: Axes) -> Shape | None:
    if axis is None:
        return None
    return tuple(handle_negative_axis(t, one) for one in (axis if isinstance(axis, Iterable) else [axis]))
