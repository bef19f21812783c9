"""Reading and writing at indices that are tensors. An index is an error where it is one in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ipusim.ops.arithmetic import Remainder
from ipusim.ops.elementwise import Equal, Maximum, where
from ipusim.ops.gather import Gather, Scatter, ScatterSum
from ipusim.ops.indexing import LinearIndex, gather_elements, scatter_elements
from ipusim.ops.logic import And, IsNaN, Not, Or
from ipusim.ops.ranges import in_range
from ipusim.ops.reduction import CumSum
from ipusim.ops.shape import Detach, Transpose, broadcast_to
from ipusim.ops.slicing import Concat, UpdateSlice, corner, spans_of
from ipusim.ops.sorting import Bucketize
from ipusim.site import callers
from ipusim.types import BOOL, FLOAT32, INT32, Shape, broadcast_shape, is_float
from ipusim.value import Value, constant, full
from poptorch._aten.registry import Call, Unsupported, axis_of, converts, with_axis
from poptorch._aten.slopes import with_slopes

_REDUCTIONS: dict[Any, str] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
    None: "none",
}


class _Addressed(NamedTuple):
    """A tensor whose indexed axes have been merged into one, and the indices along that axis."""

    table: Value
    axis: int
    indices: Value
    order: Shape
    """How the axes were permuted to bring the indexed ones together."""


def _checked(indices: Value, length: int, wraps: bool) -> Value:
    """Return the indices, checked against `length`. PyTorch Geometric's code may also use `length` itself.

    When a batch has no room for a padding node, poptorch_geometric's loaders point its padding edges one past the last
    node. Those edges read zeros and write nothing.
    """
    in_graph_layer = any(module.startswith("torch_geometric.") for module, _ in callers())
    return in_range(indices, length, wraps=wraps, ignored=length if in_graph_layer else None)


def _address(x: Value, given: Sequence[Value | None]) -> _Addressed:
    """As in NumPy, indexed axes that are not neighbours move to the front."""
    indices = {axis: index.astype(INT32) for axis, index in enumerate(given) if index is not None}
    indices = {axis: _checked(index, x.shape[axis], wraps=True) for axis, index in indices.items()}
    axes, order = list(indices), tuple(range(x.rank))
    first = axes[0]
    if axes[-1] - first >= len(axes):
        first, order = 0, (*axes, *(axis for axis in order if axis not in axes))
        x = Transpose(order)(x)
    if len(axes) == 1:
        return _Addressed(x, first, indices[axes[0]], order)
    shape, lengths = broadcast_shape(*(index.shape for index in indices.values())), x.shape[first : first + len(axes)]
    columns = [broadcast_to(index, shape).reshape((*shape, 1)) for index in indices.values()]
    table = x.reshape((*x.shape[:first], math.prod(lengths), *x.shape[first + len(axes) :]))
    return _Addressed(table, first, LinearIndex(lengths)(Concat(len(shape))(*columns)), order)


def _along(x: Value, dim: int, indices: Value, wraps: bool = False) -> Value:
    """Return the indices, with at least one axis, checked against the length of `dim`."""
    return _checked(with_axis(indices), with_axis(x).shape[axis_of(x, dim)], wraps)


@converts("index _unsafe_index")
def _index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    table, axis, merged, _ = _address(x, indices)
    return Gather(axis)(table, merged)


@converts("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    values = c.cast(values)
    if any(index is not None and index.dtype in (BOOL, np.uint8) for index in indices):
        return _put_under_mask(x, indices, values, accumulate)
    table, axis, merged, order = _address(x, indices)
    shape = (*table.shape[:axis], *merged.shape, *table.shape[axis + 1 :])
    updates = broadcast_to(values.reshape(values.shape[max(values.rank - len(shape), 0) :]), shape)
    y = Scatter(axis, "add" if accumulate else "none")(table, merged, updates).reshape(x.shape[i] for i in order)
    return y if order == tuple(range(x.rank)) else Transpose(tuple(np.argsort(order).tolist()))(y)


def _put_under_mask(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    trailing = x.rank - axis - mask.rank
    if others or (axis and math.prod(values.shape[: values.rank - trailing]) > 1):
        raise Unsupported("with a mask that is computed on the device, beside other indices,")
    if values.rank > trailing and values.shape[-trailing - 1] > 1:  # One row of values for each place that is set.
        values = _dealt(values.reshape(values.shape[-trailing - 1 :]), mask)
    else:
        values = values.reshape(values.shape[max(values.rank - trailing, 0) :])
    return where(mask.astype(BOOL).reshape(mask.shape + (1,) * trailing), x + values if accumulate else values, x)


@converts("masked_scatter")
def _masked_scatter(c: Call, x: Value, mask: Value, source: Value) -> Value:
    mask = broadcast_to(mask.astype(BOOL), c.shape)
    return where(mask, _dealt(source.reshape((source.type.size,)), mask), x)


def _dealt(rows: Value, mask: Value) -> Value:
    """Give each place that the mask selects the next row. The other places get the first."""
    counts = mask.astype(INT32)
    places = CumSum(0, exclusive=True)(counts.reshape((mask.type.size,))).reshape(mask.shape) * counts
    return Gather(0)(rows, in_range(places, rows.shape[0], remedy="Give a value for each place that the mask selects."))


@converts("index_select")
def _index_select(c: Call, x: Value, dim: int, indices: Value) -> Value:
    return Gather(axis_of(x, dim))(with_axis(x), _along(x, dim, indices))


@converts("take")
def _take(c: Call, x: Value, indices: Value) -> Value:
    return Gather(0)(x.reshape((x.type.size,)), in_range(indices, x.type.size, wraps=True))


@converts("index_fill")
def _index_fill(c: Call, x: Value, dim: int, indices: Value, value: Any) -> Value:
    """With a mask, an index that is repeated counts once towards the value's gradient."""
    x, axis, indices = with_axis(x), axis_of(x, dim), _along(x, dim, indices, wraps=True)
    marks = Scatter(0)(full(x.shape[axis : axis + 1], INT32, 0), indices, full(indices.shape, INT32, 1))
    return where((marks > 0).reshape(marks.shape + (1,) * (x.rank - axis - 1)), c.cast(value), x)


@converts("embedding")
def _embedding(
    c: Call, table: Value, indices: Value, padding: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Value:
    y = Gather(0)(table, in_range(indices, table.shape[0]))
    if not c.recorder.training:
        return y
    if scale_grad_by_freq:
        counts = Scatter(0, "add")(full(table.shape[:1], INT32, 0), indices, full(indices.shape, INT32, 1))
        y = with_slopes(y, (y, 1 / Gather(0)(counts, indices).astype(y.dtype).reshape((*indices.shape, 1))))
    if padding < 0:
        return y
    return where(Equal()(indices, indices.lift(padding)).reshape((*indices.shape, 1)), Detach()(y), y)


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    c: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> Value:
    if scale_grad_by_freq and c.needs_gradient:
        raise Unsupported("with scale_grad_by_freq")
    rows = _embedding(c, table, indices)
    rows = rows if weights is None else rows * c.cast(weights).reshape((*weights.shape, 1))
    bags = Bucketize(right=True)(constant(np.arange(indices.type.size, dtype=INT32)), offsets) - 1
    bags = where(Equal()(indices, indices.lift(padding)), c.shape[0], bags)
    if mode == 2:
        return _largest_in_bags(rows, bags, c.shape)
    empty = full((c.shape[0] + 1, *c.shape[1:]), c.dtype, 0)  # The extra bag takes the padding.
    return corner(_reduce_at(c, empty, 0, bags, rows, ("sum", "mean")[mode], False), c.shape)


def _largest_in_bags(rows: Value, bags: Value, shape: Shape) -> Value:
    """Of equal elements the first gets the gradient. An empty bag points past the rows, and so reads zeros."""
    count = rows.shape[0]
    peaks = Gather(0)(Scatter(0, "max")(full(shape, rows.dtype, -math.inf), bags, rows), bags)
    places = where(Or()(Equal()(rows, peaks), IsNaN()(rows)), constant(np.arange(count, dtype=INT32)[:, None]), count)
    return gather_elements(rows, Scatter(0, "min")(full(shape, INT32, count), bags, places), 0)


@converts("gather")
def _gather(c: Call, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    return gather_elements(with_axis(x), _along(x, dim, indices), axis_of(x, dim))


@converts("scatter scatter_add scatter_reduce index_reduce")
def _reduce_at(
    c: Call, x: Value, dim: int, indices: Value, source: Any, reduce: str | None = None, include_self: bool = True
) -> Value:
    """Combine the source into `x`: element by element, or with a vector of indices for whole slices."""
    x, axis, indices = with_axis(x), axis_of(x, dim), _along(x, dim, indices)
    reduce = "sum" if c.name.endswith("_add") else reduce
    by_element, source = c.name.startswith("scatter"), with_axis(c.cast(source))
    if by_element:
        source = corner(source, indices.shape) if isinstance(c.args[3], torch.Tensor) else source
        source = broadcast_to(source, indices.shape)

    def combine(target: Value, updates: Value, reduction: str) -> Value:
        if by_element:
            return scatter_elements(target, indices, updates, axis, reduction)
        return Scatter(axis, reduction)(target, indices, updates)

    reduction = _REDUCTIONS[reduce]
    if not include_self:
        own, x = x, combine(x, full(source.shape, x.dtype, _neutral(reduction, x.dtype)), "none")
        if c.needs_gradient and c.name.endswith("_reduce") and reduction in ("max", "min"):
            # In PyTorch an element that is left out still takes a share of the gradient if it ties, and drops it.
            x = where(And()(Equal()(own, combine(x, source, reduction)), Not()(Equal()(own, x))), Detach()(own), x)
    y = combine(x, source, reduction)
    if reduce != "mean":
        return y
    counts = combine(full(x.shape, INT32, int(include_self)), full(source.shape, INT32, 1), "add")
    counts = Maximum()(counts, counts.lift(1)).astype(y.dtype)
    return y / counts if is_float(y.dtype) else (y - Remainder()(y, counts)) / counts


def _neutral(reduction: str, dtype: np.dtype) -> float:
    low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"add": 0, "mul": 1, "max": low, "min": high}[reduction]


@converts("index_add index_copy")
def _index_add(c: Call, x: Value, dim: int, indices: Value, source: Value, alpha: float = 1) -> Value:
    return _reduce_at(c, x, dim, indices, source if alpha == 1 else source * alpha)


@converts("slice_scatter")
def _slice_scatter(
    c: Call, x: Value, source: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return UpdateSlice(spans_of(x.shape, {axis_of(x, dim): slice(start, end, step)}))(x, c.cast(source))


@converts("repeat_interleave.Tensor")
def _repeated_positions(c: Call, repeats: Value, output_size: int | None = None) -> Value:
    return Bucketize(right=True)(constant(np.arange(c.shape[0], dtype=INT32)), CumSum(0)(repeats.astype(INT32)))


def bincount(x: Value, weights: Value | None, length: int) -> Value:
    """Return the number, or the total weight, of the elements equal to each of 0 to `length - 1`."""
    if weights is None:
        weights = full(x.shape, INT32, 1)
    elif not is_float(weights.dtype):
        weights = weights.astype(FLOAT32)
    return ScatterSum(0, (length,), wraps=False)(x.astype(INT32), weights)
