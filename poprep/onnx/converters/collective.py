"""Collectives across replicas, and across the IPUs of one."""

from __future__ import annotations

from ipusim.ops.across_ipus import IpuAllReduce
from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter
from ipusim.types import check
from ipusim.value import Value
from poprep.compiler.groups import GROUP_KINDS, GroupRule
from poprep.onnx.marks import COMM_GROUP
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep_collectives import Grouping, Operator

_OPERATORS = {
    "Add": Operator.ADD,
    "Mean": Operator.MEAN,
    "Mul": Operator.MUL,
    "Min": Operator.MIN,
    "Max": Operator.MAX,
    "LogicalAnd": Operator.AND,
    "LogicalOr": Operator.OR,
    "SquareAdd": Operator.SQUARE_ADD,
    "Local": Operator.LOCAL,
}


@converts("ReplicatedAllReduce", "ReplicatedAllReduceInplace", domain=GRAPHCORE)
def all_reduce(node: OnnxNode, x: Value) -> Value:
    # A Builder need not know how many replicas there will be.
    return x if node.shapes_only else AllReduce(_grouping(node), _operator(node))(x)


@converts("ReplicatedReduceScatter", domain=GRAPHCORE)
def reduce_scatter(node: OnnxNode, x: Value) -> Value:
    return ReduceScatter(_grouping(node), _operator(node))(x)


@converts("ReplicatedAllGather", domain=GRAPHCORE)
def all_gather(node: OnnxNode, x: Value) -> Value:
    gathered = AllGather(_grouping(node))(x)
    return gathered.reshape([gathered.type.size])


@converts("AllReduce", domain=GRAPHCORE)
def all_reduce_across_ipus(node: OnnxNode, *xs: Value) -> tuple[Value, ...]:
    return IpuAllReduce(tuple(node.get("ipus", range(len(xs)))), _operator(node)).apply(*xs)


def _grouping(node: OnnxNode) -> Grouping:
    kind, size = node.marks.get(COMM_GROUP, (0, 0))
    return GroupRule(GROUP_KINDS[kind], size).grouping(node.importer.ir.replicas)


def _operator(node: OnnxNode) -> Operator:
    name = node.get("collectiveOperator", "Add")
    check(name in _OPERATORS, f"Unknown collective operator {name!r}. Use one of {', '.join(_OPERATORS)}.")
    return _OPERATORS[name]
