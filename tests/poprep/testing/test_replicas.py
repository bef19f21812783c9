import re

import numpy as np
import pytest

import popart
import popxl
from poprep.testing import JobError, assert_replicas_in_sync, replica_values, run_on_ranks
from popxl import ops

DRIFT = (
    "'w': replicas [1, 3] differ from the first of their group; the largest difference is 4, between replicas 2 and 3"
)


def drifting(replication=4):
    """`w` has two groups and misses its all-reduce. `total` has one."""
    ir = popxl.Ir(replication=replication)
    with ir.main_graph:
        w = popxl.variable(np.float32([10, 20]), name="w", replica_grouping=ir.replica_grouping(group_size=2))
        total = popxl.variable(np.float32(0), name="total")
        stream = popxl.h2d_stream((), popxl.float32)
        x = ops.host_load(stream)
        ops.add_(w, x)
        ops.add_(total, ops.collectives.replicated_all_reduce(x))
    session = popxl.Session(ir, "ipu_hw")
    return session, w, lambda *values: session.run({stream: np.float32(values)})


def inspect_drift(replication):
    import popdist

    session, w, run = drifting(replication)
    first = popdist.getReplicaIndexOffset()
    with session:
        assert_replicas_in_sync(session)
        run(*[1, 2, 3, 7][first : first + session.ir.instance_replication_factor])
        assert_replicas_in_sync(session, ignore=[w])
        try:
            assert_replicas_in_sync(session)
        except AssertionError as error:
            return replica_values(session, w).tolist(), replica_values(session, "total").tolist(), str(error)


def test_every_layout_gives_the_same_values_and_drift():
    expected = ([11, 12, 23, 27], [13] * 4, f"Replicas are out of sync:\n  {DRIFT}")
    assert inspect_drift(4) == expected
    assert run_on_ranks(inspect_drift, 4, 4) == [expected] * 4
    assert run_on_ranks(inspect_drift, 2, "popdist", launcher="poprun", replicas=4) == [expected] * 2


def test_shards_are_compared_with_their_own_copies():
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        w, shard = popxl.replica_sharded_variable(np.float32([1, 2, 3]), name="w", shard_over=2)
        ops.add_(shard, shard + 0)
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()
        assert replica_values(session, w).tolist() == [[2, 4], [6, 0], [2, 4], [6, 0]]
        assert_replicas_in_sync(session)


def test_a_popart_session_can_be_inspected():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [1]), "x")
    w = builder.addInitializedInputTensor(np.float32([100]), "w")
    (y,) = builder.aiOnnx.dropout([x], num_outputs=1, ratio=0.0)
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.mul([y, w])], 1.0)
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, 2
    device = popart.DeviceManager().acquireAvailableDevice(2)
    session = popart.TrainingSession(
        builder.getModelProto(), popart.DataFlow(1, []), loss, popart.ConstSGD(1), device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    session.run(popart.PyStepIO({x: np.float32([[1], [2]])}, {}))
    assert replica_values(session, w).tolist() == [[97], [97]]
    assert_replicas_in_sync(session)


def test_bad_arguments_are_explained():
    session, _, _ = drifting()
    with pytest.raises(popart.popart_exception, match=r"'x' is not a variable.*\['w', 'total'\]"):
        replica_values(session, "x")
    with pytest.raises(TypeError, match="Expected a PopXL session"):
        assert_replicas_in_sync(session.ir)


def test_the_sync_check_names_the_run(monkeypatch):
    monkeypatch.setenv("POPREP_CHECK", " Sync, finite")
    session, _, run = drifting()
    with pytest.raises(popart.popart_exception, match=re.escape(f"after run 2:\n  {DRIFT}")), session:
        run(1, 1, 2, 2)
        run(1, 2, 3, 7)
    monkeypatch.setenv("POPREP_CHECK_IGNORE", "other,w*")
    session, w, run = drifting()
    with session:
        run(1, 2, 3, 7)
        assert replica_values(session, w).tolist() == [11, 12, 23, 27]


def test_an_unknown_check_is_refused(monkeypatch):
    monkeypatch.setenv("POPREP_CHECK", "nan")
    with pytest.raises(popart.popart_exception, match=r"POPREP_CHECK is 'nan'\. Set it to sync, finite"):
        drifting()


@pytest.mark.parametrize(
    ("start", "x", "message"),
    [
        (0, [1, 1, -1, 1], r"Log\b.* at .*test_replicas.py:\d+ made a NaN on replica 2"),
        (0, [1, 0, 1, 1], r"Log\b.* made an infinity on replica 1"),
        (0, [1, 1, 1, np.nan], r"HostLoad.* read a NaN from the host on replica 3"),
        (np.nan, [1, 1, 1, 1], r"Add.* was given a NaN that was already in a variable on replica 0"),
    ],
)
def test_the_finite_check_names_the_first_fault(monkeypatch, start, x, message):
    monkeypatch.setenv("POPREP_CHECK", "finite")
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        stream = popxl.h2d_stream((), popxl.float32)
        masked = ops.log(ops.host_load(stream)) * 2 + np.float32([0, -np.inf])  # A mask is no fault.
        ops.add_(popxl.variable(np.float32([start, 0])), ops.exp(masked))
    with pytest.raises(popart.popart_exception, match=message), popxl.Session(ir, "ipu_hw") as session:
        session.run({stream: np.float32(x)})


def test_a_rank_can_be_killed_at_a_chosen_run(tmp_path):
    def train():
        session, _, run = drifting()
        with session:
            for number in range(1, 5):
                run(1, 1, 1, 1)
                (tmp_path / str(number)).touch()

    with pytest.raises(JobError, match="no result from rank 0, 1") as caught:
        run_on_ranks(train, 2, kill_rank=1, kill_at_run=3)
    assert caught.value.status != 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
