"""Ops that gather, scatter and sort."""

from __future__ import annotations

from ipusim.ops.gather import Gather
from ipusim.ops.indexing import (
    OneHot,
    gather_elements,
    gather_nd,
    group_axes,
    scatter_elements,
    scatter_nd,
    scatter_reduce,
)
from ipusim.ops.sorting import Bucketize, TopK
from ipusim.types import INT32, check, is_float
from ipusim.value import Value
from poprep.onnx.operands import scalar
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts, normalise_axis

_REDUCTIONS = {"Sum": "add", "Max": "max", "Min": "min", "Mul": "mul", "NoReduction": "none", "None": "none"}


@converts("Gather")
def gather(node: OnnxNode, x: Value, indices: Value) -> Value:
    return Gather(_axis(node, x))(x, indices)


@converts("GroupedGather", domain=GRAPHCORE)
def gather_in_groups(node: OnnxNode, x: Value, indices: Value) -> Value:
    return Gather(_axis(node, x), batch_dims=group_axes(x, node.get("group_size", 1)))(x, indices)


@converts("GatherElements")
def gather_by_element(node: OnnxNode, x: Value, indices: Value) -> Value:
    return gather_elements(x, indices, _axis(node, x))


@converts("GatherND")
def gather_by_coordinates(node: OnnxNode, x: Value, indices: Value) -> Value:
    return gather_nd(x, indices, node.get("batch_dims", 0))


@converts("Scatter", "ScatterElements")
def scatter_by_element(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    return scatter_elements(x, indices, updates, _axis(node, x), node.get("reduction", "none"))


@converts("ScatterND")
def scatter_by_coordinates(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    return scatter_nd(x, indices, updates, node.get("reduction", "none"))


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


def _axis(node: OnnxNode, x: Value, default: int = 0) -> int:
    return normalise_axis(node.get("axis", default), x.rank)
