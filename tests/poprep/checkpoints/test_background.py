"""Saves that overlap training: `wait=False`, and the user's own threads."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import popart
import poprep
from poprep.checkpoints.checkpoint_file import CheckpointWriter
from tests.poprep.checkpoints.sessions import as_bytes, counting, make, on_device, ready, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


@pytest.fixture
def disk(monkeypatch):
    """Tensors are written only once `disk.set()` has been called, and fail if `disk.error` is set."""
    gate, write = threading.Event(), CheckpointWriter.write
    gate.error = None

    def held(*arguments):
        assert gate.wait(60)
        if gate.error:
            raise gate.error
        write(*arguments)

    monkeypatch.setattr(CheckpointWriter, "write", held)
    yield gate
    gate.set()


def test_the_file_holds_the_moment_of_the_call(path, disk):
    session, metadata = ready(make(replicas=2, shard=True)), {"order": np.arange(3)}
    steps(session, 0, 2)
    expected = on_device(session)
    saving = poprep.save_checkpoint(session, path, metadata, wait=False)
    steps(session, 2, 3)
    metadata["order"] += 1
    assert not path.exists()
    disk.set()
    saving.wait()
    with poprep.read_checkpoint(path) as file:
        assert (as_bytes(file), file.metadata["order"].tolist()) == (expected, [0, 1, 2])


@pytest.mark.parametrize("storage", ["chip", "remote", "sharded"])
@pytest.mark.parametrize("has_run", [False, True])
def test_updates_in_place_do_not_reach_the_snapshot(path, disk, storage, has_run):
    session, v = counting(2, storage)
    if has_run:
        with session:
            session.run()
    poprep.save_checkpoint(session, path, wait=False)
    session.write_variable_data(v, np.full(7, 50, np.float32))
    with session:
        session.run()
    disk.set()
    assert poprep.read_checkpoint(path)["v"].tolist() == list(range(has_run, 7 + has_run))  # Reading waits.


@pytest.mark.parametrize("surfaces_at", ["wait", "save"])
def test_an_error_surfaces_once_and_evicts_nothing(tmp_path, disk, surfaces_at):
    session, manager = counting(1)[0], poprep.CheckpointManager(tmp_path, keep=1)
    disk.set()
    manager.save(session, 1)
    disk.error = OSError(28, "No space left on device")
    manager.save(session, 2, wait=False)
    with pytest.raises(popart.popart_exception, match=r"background save of .*2\.h5' failed.*No space left"):
        manager.wait() if surfaces_at == "wait" else manager.save(session, 3)
    assert [path.name for path in tmp_path.iterdir()] == [manager.path(1).name]
    disk.error = None
    manager.save(session, 4, wait=False)
    assert manager.restore(session) == (4, None)
    manager.wait()
    assert manager.steps() == [4]


def test_a_save_from_another_thread_holds_one_step(path, monkeypatch):
    session, declare = ready(make()), CheckpointWriter.declare
    trainer = threading.Thread(target=steps, args=(session, 0, 1))

    def interrupted(checkpoint, name, listed):
        if name == "Step___w2":
            trainer.start()
            trainer.join(0.3)
        declare(checkpoint, name, listed)

    steps(session, 0, 1)
    expected = on_device(session)
    monkeypatch.setattr(CheckpointWriter, "declare", interrupted)
    poprep.save_checkpoint(session, path)
    trainer.join()
    assert as_bytes(poprep.read_checkpoint(path)) == expected != on_device(session)


ENDING = """
import os, signal, sys, threading, numpy as np, poprep
from poprep.checkpoints.checkpoint_file import CheckpointWriter
from tests.poprep.checkpoints.sessions import holding

folder, ending = sys.argv[1:]
manager, write = poprep.CheckpointManager(folder, keep=1), CheckpointWriter.write
session = holding({"a": np.float32(1), "b": np.full(1 << 20, np.inf if ending == "late" else 2, np.float16)})[0]
session.__enter__()
manager.save(holding({"a": np.zeros(3 << 20, np.float32), "b": np.float32(0)})[0], 1)

def late(checkpoint, name, *arguments):
    threading.main_thread().join()
    if name == "b" and ending == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "b" and ending == "failed":
        raise OSError(5, "Input/output error")
    write(checkpoint, name, *arguments)

CheckpointWriter.write = late
manager.save(session, 2, wait=False)
"""


@pytest.mark.parametrize(
    ("ending", "status", "message", "kept"),
    [("late", 0, "step 2 has non-finite", [1, 2]), ("failed", 1, "Input/output error", [1]), ("killed", -9, "", [1])],
)
def test_a_program_that_ends_during_a_save_loses_no_earlier_file(tmp_path, ending, status, message, kept):
    result = subprocess.run([sys.executable, "-c", ENDING, tmp_path, ending], capture_output=True, text=True)
    manager = poprep.CheckpointManager(tmp_path)
    assert (result.returncode, message in result.stderr, manager.steps()) == (status, True, kept), result.stderr
    assert [poprep.read_checkpoint(manager.path(step))["a"].max() for step in kept] == [step - 1 for step in kept]
