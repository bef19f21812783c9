"""Sharding changes no bit of a result, wherever the groups lie among the ranks."""

import numpy as np
import pytest

import popdist
import poprep
import popxl
from poprep.testing import run_on_ranks
from popxl import ops
from popxl.ops import collectives, var_updates

REPLICAS, STEPS = 8, 3
# On 4 ranks of 2 replicas: inside a rank, over all ranks, over two, and strided past whole ranks.
GROUPINGS = [(1, 2, 2), (1, 8, 8), (1, 8, 2), (1, 4, 4), (4, 2, 2), (2, 4, 4)]
"""The stride, the group size and `shard_over`."""


def sgd(state, gradient):
    weight, velocity, _ = state
    ops.scaled_add_(velocity, gradient, a=0.9)
    ops.scaled_add_(weight, velocity, b=-0.1)


def adam(state, gradient):
    weight, m, v = state
    var_updates.accumulate_moving_average_(m, gradient, 0.9)
    var_updates.accumulate_moving_average_square_(v, gradient, 0.999)
    ops.scaled_add_(
        weight, var_updates.adam_updater(m, v, time_step=popxl.variable(0.0), beta1=0.9, beta2=0.999), b=-0.1
    )


def train(update, stride, size, shard_over, replicas=REPLICAS):
    """Return the weight and the optimizer's state. 15 elements need padding for every number of shards."""
    rng = np.random.default_rng(0)
    ir = popxl.Ir("popdist" if popdist.isPopdistEnvSet() else replicas)
    group = ir.replica_grouping(stride, size)
    initial = rng.normal(size=(group.num_groups, 5, 3)).squeeze()
    with ir.main_graph, popxl.in_sequence():
        stream = popxl.h2d_stream((4, 5), popxl.float32)
        data = initial, 0 * initial, 0 * initial
        if shard_over:
            pairs = [popxl.replica_sharded_variable(x, replica_grouping=group, shard_over=shard_over) for x in data]
            (variables, state), shards = zip(*pairs), ir.replica_grouping(stride, shard_over)
            weight = collectives.replicated_all_gather(state[0], group=shards)
        else:
            variables = state = [popxl.variable(x, replica_grouping=group) for x in data]
            weight = state[0]
        x = ops.host_load(stream)
        gradient = x.T @ ops.tanh(x @ weight)
        if shard_over == size:
            gradient = collectives.replicated_reduce_scatter(gradient, "mean", group, True)
        else:
            gradient = collectives.replicated_all_reduce(gradient, "mean", group)
            gradient = collectives.replica_sharded_slice(gradient, shards) if shard_over else gradient
        update(state, gradient)
    first = popdist.getReplicaIndexOffset()
    with popxl.Session(ir, "ipu_hw") as session:
        for batch in rng.normal(size=(STEPS, replicas, 4, 5)):
            session.run({stream: batch[first : first + ir.instance_replication_factor].squeeze()})
    result = np.stack([session.get_tensor_data(variable) for variable in variables])
    assert not np.isclose(result[0], initial).any()
    return result.tobytes()


def train_all(sharded):
    return [train(f, stride, size, over * sharded) for f in (sgd, adam) for stride, size, over in GROUPINGS]


@pytest.fixture(scope="module")
def unsharded():
    return train_all(sharded=False)


def test_in_one_process(unsharded):
    assert train_all(sharded=True) == unsharded


def test_the_same_code_runs_on_one_replica():
    assert train(adam, 1, 1, 1, replicas=1) == train(adam, 1, 1, 0, replicas=1)


@pytest.mark.parametrize("launcher", ["mpirun", "poprun"])
def test_on_four_ranks(unsharded, launcher):
    replicas = REPLICAS if launcher == "poprun" else None
    assert run_on_ranks(train_all, 4, True, launcher=launcher, replicas=replicas) == [unsharded] * 4


def read_alone():
    ir = popxl.Ir(4)
    with ir.main_graph:
        everywhere = popxl.variable(0)
        handle, shard = popxl.replica_sharded_variable(np.zeros(4, np.int32))
        ops.add_(everywhere, popxl.constant(1))
        ops.add_(shard, popxl.constant(2))
    with popxl.Session(ir) as session:
        session.run()
        seen = int(session.get_tensor_data(everywhere)) if poprep.rank() == 0 else None
        session.run()
        return seen, session.get_tensor_data(handle).tolist()


def test_one_rank_may_read_what_it_holds_by_itself():
    assert run_on_ranks(read_alone, 2) == [(1, [4] * 4), (None, [4] * 4)]
