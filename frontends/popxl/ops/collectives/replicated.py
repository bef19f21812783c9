"""Collectives within each group of replicas. Data is ordered by a replica's position in its group."""

from __future__ import annotations

import math
from typing import Literal, get_args

from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter, gather_shards
from ipusim.ops.shape import move_axis
from ipusim.value import Value
from poprep_collectives import Grouping, Operator
from poprep_collectives.shards import shard_length
from popxl.building import Rule, apply, apply_in_place
from popxl.checks import check_in_graph
from popxl.context import gcg, gir
from popxl.ops.collectives.collectives import CollectiveOps, to_collective_op
from popxl.ops.utils import handle_negative_axis
from popxl.replica_grouping import ReplicaGrouping, grouping_of
from popxl.tensor import Tensor

OutputShape = Literal["new_axis", "concat", "meta_shape", "auto"]


def replicated_all_reduce(t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None) -> Tensor:
    """Give each replica the reduction of `t` over its group. By default all replicas form one group."""
    return _collective(AllReduce(_grouping(group), to_collective_op(op)._core), t)


def replicated_all_reduce_(t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None) -> Tensor:
    """Like `replicated_all_reduce`, but in place."""
    return apply_in_place(AllReduce(_grouping(group), to_collective_op(op)._core), t=t)


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Reduce, and give each member one flat, zero-padded part. If configured as a shard, it remembers `t`'s shape."""
    sharding = configure_output_for_replicated_tensor_sharding
    return _collective(ReduceScatter(_grouping(group), to_collective_op(op)._core, sharding), t)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Keep this replica's shard of `t`, which should be equal on all members."""
    return _collective(ReduceScatter(_grouping(group), Operator.LOCAL, sharding=True), t)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None, output_shape: OutputShape = "auto"
) -> Tensor:
    """Stack the members' values on a new first axis, join them along `axis`, or put a sharded tensor together.

    "auto" does the last if `t` is a shard, and otherwise joins.
    """
    if output_shape not in get_args(OutputShape):
        raise ValueError(f"`output_shape` must be one of {get_args(OutputShape)}, but got {output_shape!r}.")
    if isinstance(axis, ReplicaGrouping):
        raise TypeError("The second argument is `axis`. Pass the grouping as `group=`.")
    grouping = _grouping(group)
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        _check_shard(t, grouping)
        return _collective(lambda x: gather_shards(x, grouping, t.meta_shape), t)
    if output_shape == "new_axis" or not t.rank:
        return _collective(AllGather(grouping), t)
    axis = handle_negative_axis(t, axis)
    joined = (*t.shape[:axis], grouping.size * t.shape[axis], *t.shape[axis + 1 :])
    return _collective(lambda x: move_axis(AllGather(grouping)(x), 0, axis).reshape(joined), t)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Keep this replica's part of `t` along `axis`, and drop that axis if the part has length 1."""
    grouping, axis = _grouping(group), handle_negative_axis(t, axis)
    length, left_over = divmod(t.shape[axis], grouping.size)
    if left_over:
        raise ValueError(
            f"Axis {axis} of {t!r} cannot be cut into {grouping.size} equal parts, one for each member of the group. "
            "Pad it, or choose another axis or group."
        )
    before, after = t.shape[:axis], t.shape[axis + 1 :]

    def own_part(x: Value) -> Value:
        parts = move_axis(x.reshape((*before, grouping.size, length, *after)), axis, 0)
        return ReduceScatter(grouping, Operator.LOCAL)(parts).reshape((*before, *[length] * (length != 1), *after))

    return _collective(own_part, t)


def _collective(rule: Rule, t: Tensor) -> Tensor:
    """Name the result after `t`: popxl-addons pairs weights' shards with their gradients by sorting names."""
    check_in_graph(gcg(), t=t)
    return apply(rule, t=t, name=f"{t.name}_collective")


def _grouping(group: ReplicaGrouping | None) -> Grouping:
    grouping = grouping_of(group, gir().replication_factor)
    if grouping.stride is None:
        raise NotImplementedError(f"Collectives need a constant stride, which {group!r} lacks. Use its `const_rg`.")
    return grouping


def _check_shard(t: Tensor, grouping: Grouping) -> None:
    if not t.meta_shape:
        raise ValueError(f"{t!r} is not a shard, so it has no meta_shape. Use output_shape='concat' or 'new_axis'.")
    if t.nelms != (expected := shard_length(math.prod(t.meta_shape), grouping.size)):
        raise ValueError(
            f"Over groups of {grouping.size}, a tensor of shape {t.meta_shape} has shards of {expected} elements, but "
            f"got {t!r}. Pass the `group` that it was sharded over, whose size is `shard_over`."
        )
