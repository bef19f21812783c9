"""Shards may meet only if each replica holds the same part of both."""

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.ops.collectives import replica_sharded_slice, replicated_all_gather, replicated_all_reduce

PARTS = np.float32([1, 2])


def added(group):
    handle, shard = popxl.replica_sharded_variable(0 * PARTS, shard_over=2)
    shard += replicated_all_reduce(replica_sharded_slice(popxl.constant(PARTS), group), "mean", group.transpose())
    return handle


def added_in_a_loop(group):
    def body(shard: popxl.TensorByRef):
        shard += replica_sharded_slice(popxl.constant(PARTS / 2), group)

    handle, shard = popxl.replica_sharded_variable(0 * PARTS, shard_over=2)
    ops.repeat(popxl.gir().create_graph(body, shard), 2, shard)
    return handle


def stored(group):
    buffer = popxl.replica_sharded_buffer((2,), popxl.float32, shard_over=2)
    handle = popxl.remote_replica_sharded_variable(0 * PARTS, buffer)
    ops.remote_store(buffer, 0, replica_sharded_slice(popxl.constant(PARTS), group))
    return handle


def gathered(group):
    whole, (_, shard) = popxl.variable(0 * PARTS), popxl.replica_sharded_variable(PARTS, shard_over=2)
    whole += replicated_all_gather(shard, group=group)
    return whole


@pytest.mark.parametrize("program", [added, added_in_a_loop, stored, gathered])
def test_a_shard_is_used_only_with_its_own_grouping(program):
    def result(**grouping):
        ir = popxl.Ir(4)
        with ir.main_graph, popxl.in_sequence():
            variable = program(ir.replica_grouping(**grouping))
        with popxl.Session(ir) as session:
            session.run()
        return session.get_tensor_data(variable).tolist()

    assert result(group_size=2) == [1, 2]
    with pytest.raises(popart.popart_exception, match=r"shards of two groupings.*\[0, 0, 1, 1\]"):
        result(stride=2)
