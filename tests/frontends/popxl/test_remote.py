import numpy as np
import pytest

import popxl
from popxl import ops
from tests.frontends.popxl.programs import per_replica, store, values

REPLICAS = 4


def test_each_replica_addresses_its_own_entries(ir):
    buffer = popxl.RemoteBuffer((), popxl.int32, 1)
    buffer.entries = 2
    ops.remote_store(buffer, per_replica([0, 1, 1, 0]), per_replica([1, 2, 3, 4]))
    target = popxl.variable(9)
    ops.remote_load_(buffer, 1, target)
    assert values(ops.remote_load(buffer, 0), target) == [[1, 0, 0, 4], [0, 2, 3, 0]]


def test_buffer_properties(ir):
    first, buffer = popxl.remote_buffer((1,), popxl.int8), popxl.remote_buffer((1,), popxl.int8)
    buffer.set_remote_buffer_info(popxl.float32, (2,), 5)
    buffer.meta_shape = [7]
    assert (buffer.remote_buffer_id, buffer.tensor_shape, buffer.tensor_dtype) == (2, (2,), popxl.float32)
    assert (buffer.entries, ops.remote_load(buffer, 0).meta_shape, len({first, buffer})) == (5, (7,), 2)
    buffer.validate_tensor_matches_buffer(popxl.constant(np.zeros(7)), num_shards=4)
    with pytest.raises(AttributeError):
        buffer.tensor_shape = (3,)


@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
@pytest.mark.parametrize("kind", ["on chip", "remote", "sharded", "remote sharded"])
def test_grouped_variables_of_every_kind_load_update_and_return(ir, kind, mode):
    group, data = ir.replica_grouping(stride=2), np.arange(6).reshape(2, 3)
    settings = {"replica_grouping": group, "retrieval_mode": mode}
    if kind == "on chip":
        variable = own = popxl.variable(data, **settings)
    elif kind == "sharded":
        variable, own = popxl.replica_sharded_variable(data, **settings)
    elif kind == "remote":
        buffer = popxl.remote_buffer((3,), popxl.int32, 2)
        variable = popxl.remote_variable(data, buffer, 1, **settings)
    else:
        buffer = popxl.replica_sharded_buffer(data.shape, popxl.int32, group, entries=2)
        variable = popxl.remote_replica_sharded_variable(data, buffer, 1, **settings)
    if "remote" in kind:
        own = ops.remote_load(buffer, 1)
    before = store(own)
    own += 10
    if "remote" in kind:
        ops.remote_store(buffer, 1, own)

    assert (variable.shape_on_replica, variable.shape_on_host) == ((3,), (2, 3))
    assert (variable.replica_grouping, variable.retrieval_mode) == (group, mode)
    rows = group.assignment if mode == "all_replicas" else [0, 1]
    session = popxl.Session(ir)
    assert session.get_tensor_data(variable).tolist() == data[rows].tolist()
    with session:
        held = session.run()[before].tolist()
    with session:
        session.run()
    assert held == ([[0, 1], [3, 4], [2, 0], [5, 0]] if "sharded" in kind else [[0, 1, 2], [3, 4, 5]] * 2)
    assert session.get_tensor_data(variable).tolist() == (data[rows] + 20).tolist()


def test_shard_over_repeats_the_shards_within_a_group(ir):
    handle, shard = popxl.replica_sharded_variable(np.arange(4), shard_over=2)
    plain = popxl.remote_buffer((2,), popxl.int32)
    popxl.remote_replica_sharded_variable(np.arange(4), plain)
    assert values(shard, ops.remote_load(plain, 0)) == [[[0, 1], [2, 3]] * 2] * 2
    assert handle.location_info == popxl.TensorLocation(popxl.TensorStorage.OffChip, popxl.ReplicatedTensorSharding.On)


def test_writing_one_variable_keeps_the_others_shards(ir):
    (a, a_shard), (b, b_shard) = (popxl.replica_sharded_variable(np.zeros(4, np.int32)) for _ in "ab")
    a_shard += 1
    b_shard += 1
    with popxl.Session(ir) as session:
        session.run()
        session.write_variable_data(a, np.full(4, 10, np.int32))
        session.run()
    assert [data.tolist() for data in session.get_tensors_data([a, b]).values()] == [[11] * 4, [2] * 4]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("popxl.remote_buffer((1,), popxl.int32, 0)", "positive integer"),
        ("ops.remote_store(buffer, 0, popxl.constant([1]))", r"int32\[1\], but .* holds int32\[2\]"),
        ("ops.remote_load(buffer, -1)", "numbered from 0"),
        ("popxl.remote_variable([1.0, 2.0], buffer), popxl.Session(ir)", r"needs float32\[2\]"),
        ("[popxl.remote_variable([1, 2], buffer) for _ in 'ab']", "already holds"),
        ("popxl.remote_variable([1, 2], buffer) + 1", "is a handle"),
        ("popxl.variable([1, 2, 3], replica_grouping=ir.replica_grouping(2))", "first axis of 2"),
        ("popxl.variable(1, retrieval_mode='all')", "Invalid retrieval_mode"),
        ("popxl.replica_sharded_variable(np.ones(6), shard_over=3)", r"Choose among \[1, 2, 4\]"),
        ("[popxl.remote_replica_sharded_variable([1] * n, buffer, n) for n in (8, 7)]", "one buffer for each shape"),
        ("popxl.remote_variable([1, 2, 3], buffer), popxl.Session(ir)", r"made at <string>:1, needs int32\[3\]"),
        ("popxl.remote_variable([1, 2], buffer, 1), popxl.Session(ir)", "entry 1 of remote buffer 1, which has 1"),
    ],
)
def test_mistakes_are_value_errors(ir, mistake, message):
    with pytest.raises(ValueError, match=message):
        eval(
            mistake, {"ir": ir, "buffer": popxl.remote_buffer((2,), popxl.int32), "popxl": popxl, "ops": ops, "np": np}
        )
