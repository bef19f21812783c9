"""Variables that live in a remote buffer, whole or sharded over replicas."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ipusim import state
from ipusim.site import user_source
from ipusim.types import TensorType
from poprep_collectives import Grouping
from poprep_collectives.layout import divisors
from poprep_collectives.shards import shard_length
from popxl import dtypes
from popxl.context import _execution_context, gir
from popxl.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping, grouping_of
from popxl.tensor.base import Tensor, Variable, _op
from popxl.tensor.creation import RetrievalMode, add_variable, describe_variable, host_copy, shape_on_replica
from popxl.tensorlocation import ExecutionContext


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable in one slot of `remote_buffer`. Programs reach it with `ops.remote_load` and `ops.remote_store`."""
    array = host_copy(data, dtype, downcast, replica_grouping, log2_scale, nan_on_overflow)
    variable = describe_variable(array, name, replica_grouping, retrieval_mode)
    if variable.type.size == remote_buffer._type.size:  # Such as data that has an axis for its single group.
        variable = replace(variable, type=variable.type.with_shape(remote_buffer.tensor_shape))
    return _add_remote(variable, array, remote_buffer, offset)


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A remote variable of which each replica holds one shard. The buffer decides how many shards there are."""
    array = host_copy(data, dtype, downcast, replica_grouping, log2_scale, nan_on_overflow)
    whole = describe_variable(array, name, replica_grouping, retrieval_mode)
    shape = whole.type.shape
    if remote_buffer.meta_shape not in ((), shape):
        raise ValueError(
            f"Cannot use {remote_buffer!r} for a replica sharded variable of shape {shape}: it holds shards of "
            f"tensors of shape {remote_buffer.meta_shape}. Use one buffer for each shape."
        )
    shards = _checked_shard_count(whole.grouping, remote_buffer._shard_over or _shards_that_fit(whole, remote_buffer))
    shard = TensorType([shard_length(whole.type.size, shards)], whole.type.dtype, shape)
    variable = _add_remote(replace(whole, type=shard, shards=shards, sharded=True), array, remote_buffer, offset)
    # A buffer that was declared with the whole shape is sized by its variables.
    slot = shard.shape if remote_buffer.tensor_shape == shape else remote_buffer.tensor_shape
    remote_buffer._update(TensorType(slot, remote_buffer._type.dtype, shape), remote_buffer.entries)
    return variable


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """Add a variable of which each replica holds one of `shard_over` shards, by default one for each group member.

    Returns a handle for the session's reads and writes of the whole tensor, and this replica's shard, for computing.
    """
    array = host_copy(data, dtype, downcast, replica_grouping, log2_scale, nan_on_overflow)
    buffer = replica_sharded_buffer(array.shape, dtypes.dtype.as_dtype(array), replica_grouping, shard_over)
    variable = remote_replica_sharded_variable(array, buffer, 0, None, name, False, replica_grouping, retrieval_mode)
    with _execution_context(ExecutionContext.WeightsFromHostFragment):
        shard = _op("remote_load")(buffer, 0, f"{name or 't'}_rts")
    with _execution_context(ExecutionContext.WeightsToHostFragment):
        _op("remote_store")(buffer, 0, shard)
    return variable, shard


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A buffer for variables whose host shape is `shape`, each cut into `shard_over` shards within its group."""
    grouping = grouping_of(replica_grouping, gir().replication_factor)
    shards = _checked_shard_count(grouping, shard_over)
    whole = shape_on_replica(tuple(shape), grouping)
    buffer = RemoteBuffer((shard_length(math.prod(whole), shards),), dtype, entries)
    buffer.meta_shape, buffer._shard_over = whole, shards
    return buffer


def _checked_shard_count(grouping: Grouping, shard_over: int | None) -> int:
    shards = ReplicaGrouping(grouping).const_rg.group_size if shard_over is None else shard_over
    if shards not in divisors(grouping.size):
        raise ValueError(
            f"Cannot shard over {shards} replicas in groups of {grouping.size}: `shard_over` must divide the group "
            f"size. Choose among {divisors(grouping.size)}."
        )
    return operator.index(shards)


def _shards_that_fit(whole: state.Variable, buffer: RemoteBuffer) -> int | None:
    counts = reversed(divisors(whole.grouping.size)[1:])
    return next((n for n in counts if buffer.tensor_shape == (shard_length(whole.type.size, n),)), None)


def _add_remote(variable: state.Variable, array: np.ndarray, buffer: RemoteBuffer, offset: int) -> Variable:
    """Give the variable a free slot. `Session` checks that it fits, because the buffer can change until then."""
    ir, slot = gir(), (buffer.remote_buffer_id, operator.index(offset))
    if buffer._ir != ir:
        raise ValueError(f"{buffer!r} belongs to another Ir. Create the buffer inside this Ir's main graph.")
    if slot in ir._remote_slots:
        raise ValueError(
            f"Entry {offset} of {buffer!r} already holds the variable made at {ir._remote_slots[slot]}. "
            "Give each variable an offset of its own."
        )
    ir._remote_slots[slot] = user_source()
    return add_variable(replace(variable, remote=slot), array)
