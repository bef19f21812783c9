"""Reductions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ipusim.op import OPS
from ipusim.ops import reduction
from ipusim.ops.running_product import cumulative_product
from ipusim.types import Shape, check
from ipusim.value import Value
from poprep.onnx.limits import follows_popart
from poprep.onnx.operands import integers, scalar
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts


@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
@converts("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduce(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    """An empty list of axes means all of them, unless the node says not. In PopART's opsets it means none."""
    listed = node.get("axes")
    if listed is None or not (listed or follows_popart(node)):
        listed = integers(node, axes)
        listed = listed if listed or node.get("noop_with_empty_axes") else None
    op: Any = OPS[node.op_type]
    return reduction.reduce(op, x, _axes(listed, x), bool(node.get("keepdims", 1)))


@converts("ReduceMedian", domain=GRAPHCORE)
def median(node: OnnxNode, x: Value) -> tuple[Value, Value]:
    return reduction.median(x, _axes(node.get("axes"), x), bool(node.get("keepdims", 1)))


@converts("ArgMax", "ArgMin")
def position_of_extreme(node: OnnxNode, x: Value) -> Value:
    op = reduction.ArgMax if node.op_type == "ArgMax" else reduction.ArgMin
    axis, last = _axis(node.get("axis", 0), x), bool(node.get("select_last_index"))
    return reduction.locate(op(axis, last), x, bool(node.get("keepdims", 1)))


@converts("CumSum")
def cumulative_sum(node: OnnxNode, x: Value, axis: Value) -> Value:
    along = _axis(scalar(node, axis), x)
    return reduction.CumSum(along, bool(node.get("exclusive")), bool(node.get("reverse")))(x)


@converts("CumProd")
def running_product(node: OnnxNode, x: Value, axis: Value) -> Value:
    return cumulative_product(x, _axis(scalar(node, axis), x), bool(node.get("exclusive")), bool(node.get("reverse")))


@converts("Histogram", domain=GRAPHCORE)
def histogram(node: OnnxNode, x: Value) -> Value:
    return reduction.Histogram(node["levels"], bool(node.get("absoluteOfInput")))(x)


def _axis(axis: int, x: Value) -> int:
    check(x.rank, f"Axis {axis} is out of acceptable range: {x.type} has no axes.")
    check(-x.rank <= axis < x.rank, f"Axis {axis} is out of acceptable range [{-x.rank}, {x.rank - 1}]")
    return int(axis) % x.rank


def _axes(axes: Iterable[int] | None, x: Value) -> Shape | None:
    return None if axes is None else tuple({_axis(axis, x) for axis in axes})
