"""Collectives across replicas."""

from __future__ import annotations

from collectives import Grouping, Operator
from ipusim.ops.collective import AllReduce, ReduceScatter, gather_shards
from popxl.building import build
from popxl.context import gcg
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor


def replicated_all_reduce(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return Tensor(build(AllReduce(_grouping(group), Operator(op)), t._core))


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    scatter = ReduceScatter(_grouping(group), Operator(op), configure_output_for_replicated_tensor_sharding)
    return Tensor(build(scatter, t._core))


def replicated_all_gather(t: Tensor, *, group: ReplicaGrouping | None = None) -> Tensor:
    """Put a sharded tensor together again."""
    return Tensor(build(lambda shard: gather_shards(shard, _grouping(group), shard.type.meta_shape), t._core))


def _grouping(group: ReplicaGrouping | None) -> Grouping:
    return (group or gcg().ir.replica_grouping())._core
