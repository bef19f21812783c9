"""Collectives across replicas. They have no kernel: the engine runs them with the `collectives` package."""

from __future__ import annotations

import math

from ipusim.errors import popart_exception
from ipusim.op import Op
from ipusim.ops.slicing import trim
from ipusim.types import Shape, TensorType, check
from ipusim.value import Value
from poprep_collectives import Grouping, Operator
from poprep_collectives.shards import shard_length


class Collective(Op, abstract=True):
    grouping: Grouping
    effect = "collective"


class AllReduce(Collective):
    operator: Operator = Operator.ADD

    def infer(self, x: TensorType) -> TensorType:
        return x

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        if self.operator not in (Operator.ADD, Operator.MEAN, Operator.LOCAL):
            raise popart_exception(f"An all-reduce with '{self.operator.value}' has no gradient: use add or mean.")
        return self(dy)


class ReduceScatter(Collective):
    """Each member keeps one flat shard of the reduction. If `sharding`, the shard remembers the whole shape."""

    operator: Operator = Operator.ADD
    sharding: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType([shard_length(x.size, self.grouping.size)], x.dtype, x.shape if self.sharding else ())

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        if self.operator is not Operator.LOCAL:
            raise popart_exception(f"A reduce-scatter has a gradient only for Local, not '{self.operator.value}'.")
        return gather_shards(dy, self.grouping, x.shape)


class AllGather(Collective):
    """The members' values along a new first axis."""

    exact = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((self.grouping.size, *x.shape))

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        # PopART assumes that all members have the same gradient, so each takes its own slice, with no reduction.
        return ReduceScatter(self.grouping, Operator.LOCAL)(dy).reshape(x.shape)


def gather_shards(shard: Value, grouping: Grouping, shape: Shape) -> Value:
    """Put a sharded tensor together again, without its padding."""
    expected = shard_length(math.prod(shape), grouping.size)
    check(
        shard.type.size == expected,
        f"A tensor of shape {list(shape)} over groups of {grouping.size} has shards of {expected} elements, but this "
        f"one has {shard.type.size}. Gather it with the grouping that it was sharded over.",
    )
    flat = AllGather(grouping)(shard).reshape([grouping.size * expected])
    return trim(flat, 0, 0, math.prod(shape)).reshape(shape)
