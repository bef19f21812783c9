"""Gathering and scattering by element, by coordinates and by segment, all in terms of `ipusim.ops.gather`."""

from __future__ import annotations

import math

import numpy as np

from ipusim.graph import Tensor
from ipusim.op import Op
from ipusim.ops.elementwise import Cast
from ipusim.ops.gather import Gather, Scatter, ScatterSum, check_indices
from ipusim.ops.ranges import CheckRange, in_range
from ipusim.ops.shape import BroadcastTo, Identity, broadcast_to, move_axis, with_rank
from ipusim.ops.slicing import UpdateSlice, corner, whole_spans
from ipusim.types import INT32, Shape, TensorType, check, check_axis, is_float
from ipusim.value import Value, constant, full


class LinearIndex(Op):
    """Turn coordinates, along the last axis, into indices of the flattened `shape`. A bad one gives a bad index."""

    shape: Shape
    exact = True
    differentiable = False

    def infer(self, coordinates: TensorType) -> TensorType:
        check_indices(coordinates)
        return TensorType(coordinates.shape[:-1], INT32)

    def run(self, coordinates: np.ndarray) -> np.ndarray:
        lengths = np.array(self.shape, np.intp)
        strides = np.array([math.prod(self.shape[axis + 1 :]) for axis in range(len(lengths))], np.intp)
        inside = ((coordinates >= -lengths) & (coordinates < lengths)).all(-1)
        return np.where(inside, (coordinates % lengths) @ strides, math.prod(self.shape))


class OneHot(Op):
    """A new `axis` that holds `values[1]` at each index and `values[0]` elsewhere."""

    depth: int
    axis: int
    wraps: bool = True
    """A negative index counts from the end. Otherwise it selects nothing, as any index out of range does."""
    exact = True

    def infer(self, indices: TensorType, values: TensorType) -> TensorType:
        check_indices(indices)
        check(self.depth > 0, f"The number of classes must be positive, but it is {self.depth}.")
        check(values.shape == (2,), f"The values must be [off, on], of shape [2], but they are {values}.")
        result = values.with_shape((*indices.shape[: self.axis], self.depth, *indices.shape[self.axis :]))
        check_axis(self.axis, result)
        return result

    def run(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        indices = np.expand_dims(indices.astype(np.intp), self.axis + 1)
        indices += (indices < 0) * (self.depth * self.wraps)
        classes = np.arange(self.depth).reshape(-1, *(1,) * (indices.ndim - self.axis - 2))
        off, on = (with_rank(values[:, i], indices.ndim) for i in (0, 1))
        return np.where(indices == classes, on, off)

    def grad(self, dy: Value, indices: Value, values: Value, y: Value) -> tuple[None, Value]:
        chosen = self(indices, constant(np.arange(2, dtype=INT32)))
        return None, ScatterSum(0, values.shape)(chosen, dy)


def group_axes(x: Value, groups: int) -> int:
    """The `batch_dims` of a gather in `groups` groups. A single group has no axis of its own."""
    check(
        groups == 1 or x.shape[:1] == (groups,), f"With a group size of {groups}, axis 0 of {x.type} must be as long."
    )
    return int(groups > 1)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """`np.take_along_axis`, where the indices may be shorter than `x` on any axis."""
    last = x.rank - 1
    source = corner(x, _reached(x, indices, axis))
    if of_slices := _of_slices(indices, axis):
        return Gather(axis, batch_dims=axis)(source, of_slices)
    picked = Gather(last, batch_dims=last)(move_axis(source, axis, last), move_axis(indices, axis, last))
    return move_axis(picked, last, axis)


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    """The counterpart of `gather_elements`: write or combine each update at its index. Further updates are unused."""
    enough = indices.rank == updates.rank and all(i <= u for i, u in zip(indices.shape, updates.shape))
    check(enough, f"The updates, {updates.type}, must be as long on every axis as the indices, {indices.type}.")
    last, target, updates = x.rank - 1, corner(x, _reached(x, indices, axis)), corner(updates, indices.shape)
    if of_slices := _of_slices(indices, axis):
        return _into_corner(x, Scatter(axis, reduction, batch_dims=axis)(target, of_slices, updates))
    operands = (move_axis(operand, axis, last) for operand in (target, indices, updates))
    return _into_corner(x, move_axis(Scatter(last, reduction, batch_dims=last)(*operands), last, axis))


def gather_nd(x: Value, coordinates: Value, batch_dims: int = 0) -> Value:
    """Pick the slices of `x` whose leading coordinates, after the batch axes, lie along the last axis."""
    return Gather(batch_dims, batch_dims=batch_dims)(*_linearised(x, coordinates, batch_dims))


def scatter_nd(x: Value, coordinates: Value, updates: Value, reduction: str = "none") -> Value:
    """The counterpart of `gather_nd`."""
    return Scatter(0, reduction)(*_linearised(x, coordinates, 0), updates).reshape(x.shape)


def scatter_reduce(
    data: Value,
    indices: Value,
    initial: Value | None,
    *,
    axis: int,
    size: int,
    reduction: str,
    broadcast: bool = True,
    grouped: bool = False,
) -> Value:
    """Combine the elements of `data` that have the same index along `axis`, as `torch_scatter.scatter` does.

    With `broadcast` the indices are expanded to the data; without it, the data is cut down to the indices. If there is
    no `initial`, the result has `size` entries along `axis`, and those that no index names are 0 (1 for products).
    `grouped` says that axis 0 of the data and of the indices counts independent problems.
    """
    check(-data.rank <= axis < data.rank, f"axis = {axis} is outside the acceptable range [{-data.rank}, {data.rank}).")
    check(size > 0, f"axis_size = {size} is not valid: the result needs at least one entry along the axis.")
    check(
        indices.rank <= data.rank if broadcast else indices.rank == data.rank,
        f"Invalid rank for indices input. The indices are {indices.type}, but the data is {data.type}.",
    )
    axis %= data.rank
    indices = in_range(indices, initial.shape[axis] if initial and initial.rank > axis else size, wraps=True)
    if broadcast:
        indices = _aligned_indices(indices, data, axis, grouped)
    else:
        data = corner(data, indices.shape)
    if initial is None:
        initial = full((*data.shape[:axis], size, *data.shape[axis + 1 :]), data.dtype, int(reduction == "mul"))
        if reduction in ("max", "min"):  # The initial zeros must not count as candidates.
            loser = full(data.shape, data.dtype, _limits(data.dtype)[reduction == "min"])
            initial = _scatter_segments(initial, indices, loser, axis, "none")
    return _scatter_segments(initial, indices, data, axis, reduction)


def _of_slices(indices: Value, axis: int) -> Value | None:
    """If the indices were only expanded along the axes after `axis`, return one for each slice: that is cheaper."""
    node = indices.producer if isinstance(indices, Tensor) and axis < indices.rank - 1 else None
    if node and isinstance(node.op, Identity | Cast | CheckRange):
        inner = _of_slices(node.inputs[0], axis)
        return inner and node.op(inner)
    if not (node and isinstance(node.op, BroadcastTo)):
        return None
    (source,), shape = node.inputs, (1,) * (indices.rank - node.inputs[0].rank) + node.inputs[0].shape
    is_expanded = math.prod(shape[axis + 1 :]) == 1
    return broadcast_to(source.reshape(shape[: axis + 1]), indices.shape[: axis + 1]) if is_expanded else None


def _aligned_indices(indices: Value, data: Value, axis: int, grouped: bool) -> Value:
    """Give the indices the data's rank. A plain vector of them (one for each group) lies along `axis`."""
    shape = indices.shape
    if indices.rank == 1 + grouped and axis >= grouped:
        shape = (*shape[:-1], *(1,) * (axis - grouped), shape[-1])
    shape += (1,) * (data.rank - len(shape))
    check(
        all(length in (1, wanted) for length, wanted in zip(shape, data.shape)),
        f"Failed to expand 'indices' shape {list(indices.shape)} to the data's shape {list(data.shape)}.",
    )
    check(
        shape[axis] == data.shape[axis],
        f"Partial broadcasting of indices is not currently supported: {list(indices.shape)} needs an index for each "
        f"of the {data.shape[axis]} entries along axis {axis}.",
    )
    return indices.reshape(shape)


def _scatter_segments(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    if indices.type.size != indices.shape[axis]:
        return scatter_elements(x, broadcast_to(indices, updates.shape), updates, axis, reduction)
    target = corner(x, _reached(x, updates, axis))  # One index for each whole slice, which is far cheaper.
    return _into_corner(x, Scatter(axis, reduction)(target, indices.reshape((indices.type.size,)), updates))


def _limits(dtype: np.dtype) -> tuple[float, float]:
    return (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _reached(x: Value, indices: Value, axis: int) -> Shape:
    """The shape of the part of `x` that elementwise indices can reach."""
    check_axis(axis, x.type)
    check(indices.rank == x.rank, f"The indices, {indices.type}, must have the rank of the data, {x.type}.")
    return (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :])


def _into_corner(x: Value, part: Value) -> Value:
    return part if part.shape == x.shape else UpdateSlice(whole_spans(part.shape))(x, part)


def _linearised(x: Value, coordinates: Value, first: int) -> tuple[Value, Value]:
    fits = coordinates.rank > first and first + coordinates.shape[-1] <= x.rank
    check(fits, f"The last axis of the indices, {coordinates.type}, must hold coordinates into {x.type}.")
    stop = first + coordinates.shape[-1]
    addressed = x.shape[first:stop]
    indices = LinearIndex(addressed)(in_range(coordinates, *addressed, wraps=True))
    return x.reshape((*x.shape[:first], math.prod(addressed), *x.shape[stop:])), indices
