"""What each rank of a real job reads, sends and holds while saving and loading; and being preempted."""

import os
import signal
import tempfile
import threading
import tracemalloc

import numpy as np
import pytest

import popart
import poprep
import popxl
from poprep.checkpoints import neighbours
from poprep.files.container import Container, pieces
from poprep.testing import replica_values, run_on_ranks
from tests.poprep.checkpoints.sessions import (
    as_bytes,
    counting,
    cut,
    damage,
    grouped,
    make,
    mlp,
    on_device,
    ready,
    steps,
)

WHOLE = np.arange(48, dtype=np.float32).reshape(4, 12)


def without_a_shared_folder(folder):
    """Each rank works in a folder of its own, so that the same relative names reach a file only on rank 0."""
    (own := folder / str(poprep.rank())).mkdir()
    os.chdir(own)
    pieces.PIECE_BYTES = 12
    manager, found = poprep.CheckpointManager("run"), {}
    saved, session = (ready(make(mlp(seed, batch_norm=True), replicas=4, shard=True)) for seed in (0, 1))
    for step in (1, 2):
        steps(saved, step, 1)
        manager.save(saved, step, {"order": np.arange(step)}, wait=False)
    manager.wait()
    step, metadata = manager.restore(session)
    found["resumed"] = step, metadata["order"].tolist(), steps(session, 3, 2) == steps(saved, 3, 2)
    found["same means"] = np.array_equal(replica_values(session, "mean"), replica_values(saved, "mean"))

    if poprep.rank() == 0:
        damage(manager.path(2), "variables/w2")
    before = on_device(session)
    with pytest.raises(poprep.DamagedFileError, match="'variables/w2' fails its checksum"):
        manager.restore(session, step=2)
    found["untouched"] = on_device(session) == before

    poprep.save_checkpoint(grouped(cut(WHOLE, 4, 1), 4)[0], "parts.h5")
    if poprep.rank() == 1:  # A stale file of the same name must not be mixed in.
        poprep.write_checkpoint("parts.h5", {"v": -cut(WHOLE, 4, 1)})
    session, v = grouped(0 * cut(WHOLE, 2, 1), 2, shards=3)
    poprep.load_checkpoint(session, "parts.h5", regroup={"v": 1})
    with session:
        session.run()
    return found | {"regrouped": session.get_tensor_data(v).tolist(), "files": sorted(os.listdir())}


def test_only_rank_0_needs_to_see_the_files(tmp_path):
    expected = {"resumed": (2, [0, 1], True), "same means": True, "untouched": True}
    expected |= {"regrouped": cut(WHOLE, 2, 1).tolist()}
    first, second = run_on_ranks(without_a_shared_folder, 2, tmp_path)
    assert (first, second) == (expected | {"files": ["parts.h5", "run"]}, expected | {"files": ["parts.h5"]})


def costs(path):
    """Bytes read and extra memory, as fractions of the state: two tensors, each in two groups of two shards."""
    pieces.PIECE_BYTES, size, ir = 1 << 16, 1 << 20, popxl.Ir(4)
    with ir.main_graph:
        for name in "ab":
            value, grouping = np.ones((2, size), np.float32), ir.replica_grouping(group_size=2)
            shard = popxl.replica_sharded_variable(value, name=name, replica_grouping=grouping)[1]
            shard += 1
    total, read, fill, found = 16 * size, [], Container._fill, {}
    Container._fill = lambda self, data, offset: read.append(len(data)) or fill(self, data, offset)
    poprep.save_checkpoint(counting(2)[0], path)  # Whatever is imported on first use does not count.
    poprep.load_checkpoint(counting(2)[0], path)
    with popxl.Session(ir, weights_to_host_on_exit=False) as session:
        session.run()
        tracemalloc.start()
        poprep.save_checkpoint(session, path)
        found["save"] = tracemalloc.get_traced_memory()[1] / total
        poprep.load_checkpoint(session, path)
        found["load"] = tracemalloc.get_traced_memory()[1] / total
        tracemalloc.stop()
    found["read"] = sum(read) / total
    if poprep.rank() == 0:
        damage(path, "variables/b")  # In the second rank's half.
    with pytest.raises(poprep.DamagedFileError, match="'variables/b' fails its checksum"):
        poprep.load_checkpoint(session, path)
    return found


def test_a_rank_verifies_its_half_of_the_file_and_reads_and_holds_only_its_own_rows(tmp_path):
    for found in run_on_ranks(costs, 2, tmp_path / "state.h5"):
        assert found["read"] == pytest.approx(0.5 + 0.5, abs=0.01)
        assert found["save"] < 0.1
        assert found["load"] < 0.5 + 0.1


def in_the_background(folder):
    """Rank 1's writes wait until training has moved on, and then succeed, fail, or never report."""
    pieces.PIECE_BYTES, gate, write, trouble, found = 12, threading.Event(), neighbours.write_piece, [], {}

    def held(*arguments):
        assert gate.wait(60)
        if trouble:
            raise trouble[-1]
        found["wrote"] = True
        return write(*arguments)

    neighbours.write_piece, manager = held, poprep.CheckpointManager(folder / "run", keep=1)
    session = ready(make(mlp(batch_norm=True), replicas=4, shard=True))
    steps(session, 0, 2)
    blocking = poprep.CheckpointManager(folder / "blocking").save(session, 1)
    tempfile.tempdir = str(folder / "missing")  # As on another host, no pipe opens. So rank 1 sends its pieces.
    (sent := poprep.CheckpointManager(folder / "sent")).save(session, 1, wait=False)
    sent.wait()
    tempfile.tempdir = None
    manager.save(session, 1, wait=False)
    steps(session, 2, 2)
    assert not found and manager.steps() == []
    gate.set()
    manager.wait()
    assert manager.path(1).read_bytes() == blocking.read_bytes() == sent.path(1).read_bytes()

    with pytest.warns(UserWarning, match="step 2 has non-finite values .* in 'v'"):
        manager.save(grouped(np.float32([[1], [np.nan]]), 2)[0], 2, wait=False)
        manager.wait()
    for error, message in ((OSError(28, "No space left"), "No space left"), (SystemExit(), "It ended before")):
        trouble.append(error)
        manager.save(session, 3, wait=False)
        with pytest.raises(popart.popart_exception, match="failed" if poprep.rank() else f"Rank 1 .*{message}"):
            manager.wait()
    return found, sorted(os.listdir(folder / "run"))


def test_a_rank_on_the_same_host_writes_its_own_pieces_in_the_background(tmp_path):
    files = ["step-000000001.h5", "step-000000002.h5"]
    assert run_on_ranks(in_the_background, 2, tmp_path) == [({}, files), ({"wrote": True}, files)]


def job(folder, preempt_at, number=None):
    session, manager = ready(make(replicas=2, shard=True)), poprep.CheckpointManager(folder)
    done, _ = manager.restore(session) or (0, None)
    for step in range(done + 1, 9):
        steps(session, step, 1)
        if step == preempt_at and poprep.rank() == 1:
            os.kill(os.getpid(), number)
        if poprep.preempted() or step == 8:
            manager.save(session, step)
            return done, step


@pytest.mark.parametrize(("launcher", "number"), [("mpirun", signal.SIGTERM), ("poprun", signal.SIGUSR1)])
@pytest.mark.slow
def test_a_preempted_job_saves_at_one_step_and_resumes_with_the_same_bits(tmp_path, launcher, number):
    assert run_on_ranks(job, 2, tmp_path, 3, number, launcher=launcher) == [(0, 3)] * 2
    assert run_on_ranks(job, 2, tmp_path, None, launcher=launcher) == [(3, 8)] * 2
    unbroken = ready(make(replicas=2, shard=True))
    steps(unbroken, 1, 8)
    assert as_bytes(poprep.read_checkpoint(tmp_path / "step-000000008.h5")) == on_device(unbroken)
