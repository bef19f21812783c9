"""Replication tests at the sizes of real Pods, on one computer: `pytest examples/test_replication.py`."""

import numpy as np
import pytest

import popxl
from poprep.testing import assert_replicas_in_sync, assert_same_on_ranks, replica_values
from popxl import ops

TENSOR_PARALLEL = 4

at_every_size = pytest.mark.parametrize("replicas", [16, 64, 256, 4096], ids=["Pod16", "Pod64", "Pod256", "4096"])


def gradients(replicas, size):
    """Whole numbers that differ between replicas: sums are exact, and a mix-up shows."""
    return np.random.default_rng(0).integers(-8, 8, (replicas, size)).astype(np.float32)


def grouped_step(replicas, all_reduce=True):
    """Update a weight that has one part for each tensor-parallel position, with its copies strided over replicas."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph:
        copies = ir.replica_grouping(stride=TENSOR_PARALLEL)
        w = popxl.variable(np.zeros((TENSOR_PARALLEL, 8), np.float32), name="w", replica_grouping=copies)
        stream = popxl.h2d_stream((8,), popxl.float32)
        gradient = ops.host_load(stream)
        ops.add_(w, ops.collectives.replicated_all_reduce(gradient, group=copies) if all_reduce else gradient)
    return popxl.Session(ir, "ipu_hw"), stream, w


def sharded_step(replicas, size):
    """Update a weight of which each replica holds one shard."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph:
        w, shard = popxl.replica_sharded_variable(np.arange(size, dtype=np.float32), name="w")
        stream = popxl.h2d_stream((size,), popxl.float32)
        gradient = ops.collectives.replicated_reduce_scatter(
            ops.host_load(stream), configure_output_for_replicated_tensor_sharding=True
        )
        ops.add_(shard, gradient)
    return popxl.Session(ir, "ipu_hw"), stream, w


@at_every_size
def test_each_group_sums_only_its_own_gradients(replicas):
    session, stream, w = grouped_step(replicas)
    data = gradients(replicas, 8)
    with session:
        session.run({stream: data})
        assert_replicas_in_sync(session)
        sums = data.reshape(-1, TENSOR_PARALLEL, 8).sum(axis=0)
        np.testing.assert_array_equal(replica_values(session, w), sums[np.arange(replicas) % TENSOR_PARALLEL])


@at_every_size
def test_a_forgotten_all_reduce_is_found(replicas):
    session, stream, _ = grouped_step(replicas, all_reduce=False)
    with session:
        session.run({stream: gradients(replicas, 8)})
        with pytest.raises(AssertionError, match=r"'w': replicas \[4, 5, 6, 7"):
            assert_replicas_in_sync(session)


@at_every_size
def test_each_replica_holds_and_updates_its_own_shard(replicas):
    size = 2 * replicas
    session, stream, w = sharded_step(replicas, size)
    data = gradients(replicas, size)
    expected = np.arange(size) + data.sum(axis=0)
    with session:
        session.run({stream: data})
        np.testing.assert_array_equal(replica_values(session, w), expected.reshape(replicas, 2))
        np.testing.assert_array_equal(session.get_tensor_data(w), expected)


def test_the_number_of_ranks_changes_no_bit():
    def train():
        weights = {}
        for name, (session, stream, w) in {"grouped": grouped_step(256), "sharded": sharded_step(256, 1000)}.items():
            with session:
                session.run({stream: np.random.default_rng(0).standard_normal((256, *stream.shape), np.float32)})
                weights[name] = replica_values(session, w)
        return weights

    assert_same_on_ranks(train, ranks=(1, 2, 4))
