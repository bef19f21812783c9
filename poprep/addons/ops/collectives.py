"""Collectives for tensor parallelism and for sharding within a part of the replicas."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from ipusim.graph import Graph
from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter, gather_shards
from ipusim.ops.shape import Identity
from ipusim.types import TensorType, check
from ipusim.value import Value
from poprep.addons.ops.base import AddonsComposite
from poprep_collectives import Grouping, Operator


class _Reduction(AddonsComposite, abstract=True):
    grouping: Grouping
    operator: Operator
    operators: ClassVar[tuple[Operator, ...]] = (Operator.ADD, Operator.MEAN)

    def check_operator(self) -> None:
        allowed = " or ".join(f"'{operator.value}'" for operator in self.operators)
        check(self.operator in self.operators, f"This collective takes {allowed}, not '{self.operator.value}'.")


class AllReduceStrided(_Reduction):
    """An all-reduce within each group.

    With `identical_inputs` only its gradient is reduced, and `replace_identities` must remove it before it can run.
    """

    identical_inputs: bool = False
    identical_gradients: bool = False

    def infer(self, x: TensorType) -> list[TensorType]:
        self.check_operator()
        return [x]

    def expand(self, x: Value) -> Value:
        check(
            not self.identical_inputs,
            "An all-reduce of identical inputs cannot run until the `OpToIdentityPattern` pattern has removed it. Call "
            "popxl_addons.patterns.apply_pre_alias_patterns(ir) after autodiff and before making the session.",
        )
        return AllReduce(self.grouping, self.operator)(x)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return replace(self, identical_inputs=self.identical_gradients, identical_gradients=self.identical_inputs)(dy)


class AllReduceTP(AllReduceStrided):
    """The all-reduce of tensor-parallel layers, which can only add."""

    operators = (Operator.ADD,)


class ReduceScatterStrided(_Reduction):
    """Reduces within each group, and gives each member one flat, zero-padded part."""

    sharding: bool = False

    def expand(self, x: Value) -> Value:
        self.check_operator()
        return ReduceScatter(self.grouping, self.operator, self.sharding)(x)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        dx = gather_shards(dy, self.grouping, x.shape)
        return dx / self.grouping.size if self.operator is Operator.MEAN else dx


class AllGatherStrided(AddonsComposite):
    """The members' values, flat and end to end. Shards lose their padding."""

    grouping: Grouping

    def expand(self, x: Value) -> Value:
        shape = x.type.meta_shape
        gathered = gather_shards(x, self.grouping, shape) if shape else AllGather(self.grouping)(x)
        return gathered.reshape([gathered.type.size])

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        # Like PopXL's own all-gather, this takes every member to hold the same gradient.
        return ReduceScatter(self.grouping, Operator.LOCAL)(dy).reshape(x.shape)


def replace_identities(graph: Graph) -> None:
    """Afterwards each all-reduce of identical inputs is an identity, whose gradient is no longer reduced."""
    for node in graph.nodes:
        if isinstance(node.op, AllReduceStrided) and node.op.identical_inputs:
            node.op = Identity()
