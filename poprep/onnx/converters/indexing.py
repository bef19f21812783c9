"""Ops that gather, scatter and sort."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ipusim.ops.arithmetic import Floor, Remainder
from ipusim.ops.elementwise import Equal, where
from ipusim.ops.gather import Gather, Scatter
from ipusim.ops.indexing import (
    OneHot,
    gather_elements,
    gather_nd,
    group_axes,
    scatter_elements,
    scatter_nd,
    scatter_reduce,
)
from ipusim.ops.ranges import in_range
from ipusim.ops.shape import Detach, move_axis
from ipusim.ops.sorting import Bucketize, TopK
from ipusim.types import INT32, carrier, check, is_float
from ipusim.value import Value, constant, full
from poprep.onnx.marks import PADDING_INDEX
from poprep.onnx.operands import scalar
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts, normalise_axis

_REDUCTIONS = {"Sum": "add", "Max": "max", "Min": "min", "Mul": "mul", "NoReduction": "none", "None": "none"}


@converts("Gather")
def gather(node: OnnxNode, x: Value, indices: Value) -> Value:
    y = Gather(_axis(node, x))(x, _along_axis(node, x, indices))
    if node.training and PADDING_INDEX in node.marks:
        is_padding = Equal()(indices, indices.lift(node.marks[PADDING_INDEX]))
        return where(is_padding.reshape((*indices.shape, *(1,) * (x.rank - 1))), Detach()(y), y)
    return y


@converts("GroupedGather", domain=GRAPHCORE)
def gather_in_groups(node: OnnxNode, x: Value, indices: Value) -> Value:
    indices = _along_axis(node, x, indices)
    return Gather(_axis(node, x), batch_dims=group_axes(x, node.get("group_size", 1)))(x, indices)


@converts("GatherElements")
def gather_by_element(node: OnnxNode, x: Value, indices: Value) -> Value:
    return gather_elements(x, _along_axis(node, x, indices), _axis(node, x))


@converts("GatherND")
def gather_by_coordinates(node: OnnxNode, x: Value, indices: Value) -> Value:
    return gather_nd(x, indices, node.get("batch_dims", 0))


@converts("Scatter", "ScatterElements")
def scatter_by_element(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    indices = _along_axis(node, x, indices)
    return _reducing(
        node, lambda x, updates, how: scatter_elements(x, indices, updates, _axis(node, x), how), x, updates
    )


@converts("ScatterND")
def scatter_by_coordinates(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    return _reducing(node, lambda x, updates, how: scatter_nd(x, indices, updates, how), x, updates)


@converts("TensorScatter")
def update_cache(node: OnnxNode, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis, mode = _axis(node, cache, -2), node.get("mode", "linear")
    check(mode in ("linear", "circular"), f"The mode must be linear or circular, but it is '{mode}'.")
    check(
        axis and update.rank == cache.rank and update.shape[axis] <= cache.shape[axis],
        f"The update, {update.type}, must fit into the cache, {cache.type}, along axis {axis}, which cannot be 0.",
    )
    starts = starts.astype(INT32) if starts else full(cache.shape[:1], INT32, 0)
    positions = starts.reshape((cache.shape[0], 1)) + constant(np.arange(update.shape[axis], dtype=INT32))
    if mode == "circular":
        positions = Remainder()(positions, positions.lift(cache.shape[axis]))
    return Scatter(axis, batch_dims=1, wraps=False)(cache, in_range(positions, cache.shape[axis]), update)


@converts("ReverseSequence")
def reverse_sequences(node: OnnxNode, x: Value, lengths: Value) -> Value:
    axes = node.get("batch_axis", 1), node.get("time_axis", 0)
    check(
        x.rank >= 2 and set(axes) == {0, 1}, f"The batch and time axes must be the first two of {x.type}, not {axes}."
    )
    lines = move_axis(x, axes[0], 0)
    lengths = in_range(lengths, lines.shape[1] + 1)
    steps, ends = constant(np.arange(lines.shape[1], dtype=INT32)), lengths.astype(INT32).reshape((lines.shape[0], 1))
    return move_axis(Gather(1, batch_dims=1)(lines, where(steps < ends, ends - 1 - steps, steps)), 0, axes[0])


@converts("ScatterReduce", domain=GRAPHCORE)
def scatter_and_reduce(node: OnnxNode, data: Value, indices: Value, initial: Value | None = None) -> Value:
    reduction = node.get("reduction", "Sum")
    check(reduction in _REDUCTIONS, f"Unknown reduction {reduction!r}. Use a member of popart.ScatterReduction.")
    return scatter_reduce(
        data,
        indices,
        initial,
        axis=node.get("axis", -1),
        size=node["axis_size"],
        reduction=_REDUCTIONS[reduction],
        broadcast=bool(node.get("enable_index_broadcast", 1)),
        grouped=node.get("group_size", 1) > 1,
    )


@converts("OneHot")
def one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    op = OneHot(int(scalar(node, depth)), normalise_axis(node.get("axis", -1), indices.rank + 1), node.opset >= 11)
    return op(indices.astype(INT32) if is_float(indices.dtype) else indices, values)


@converts("TopK")
def top_k(node: OnnxNode, x: Value, k: Value | None = None) -> tuple[Value, ...]:
    return TopK(scalar(node, k) if k else node["k"], _axis(node, x, -1), bool(node.get("largest", 1))).apply(x)


@converts("Sort", domain=GRAPHCORE)
def sort(node: OnnxNode, x: Value) -> tuple[Value, ...]:
    axis = _axis(node, x, -1)
    return TopK(x.shape[axis], axis, bool(node.get("descending", 0))).apply(x)


@converts("Bucketize", domain=GRAPHCORE)
def bucketize(node: OnnxNode, x: Value, boundaries: Value) -> Value:
    return Bucketize(bool(node.get("right", 0)))(x, boundaries)


def _reducing(node: OnnxNode, scatter: Callable[[Value, Value, str], Value], x: Value, updates: Value) -> Value:
    """A mean counts the original value too, and rounds integers down."""
    if (reduction := node.get("reduction", "none")) != "mean":
        return scatter(x, updates, reduction)
    wide = carrier(x.dtype) if is_float(x.dtype) else np.dtype(np.float64)
    total = scatter(x.astype(wide), updates.astype(wide), "add")
    mean = total / scatter(full(x.shape, wide, 1), full(updates.shape, wide, 1), "add")
    return (mean if is_float(x.dtype) else Floor()(mean)).astype(x.dtype)


def _along_axis(node: OnnxNode, x: Value, indices: Value) -> Value:
    return in_range(indices, x.shape[_axis(node, x)], wraps=True)


def _axis(node: OnnxNode, x: Value, default: int = 0) -> int:
    return normalise_axis(node.get("axis", default), x.rank)
