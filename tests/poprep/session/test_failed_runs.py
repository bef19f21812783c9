"""After a run that fails, all state has its old value, or else the session refuses to go on until it is written."""

import os
import signal
import tracemalloc

import numpy as np
import pytest

import popart
import poprep
import popxl
from popxl import ops

SIZE = 1 << 20  # 4 MiB of float32.
REFUSAL = r"failed while it was updating '\w+'.* in place.*POPREP_UNDO_MB"


class Counters:
    """Each run adds 1 to some variables, and then reads a remote buffer at an offset that the host chooses."""

    def __init__(self, place, count=2, dtype=np.float32):
        ir, zeros = popxl.Ir(2), np.zeros(SIZE, dtype)
        with ir.main_graph, popxl.in_sequence():
            buffer = popxl.remote_buffer((SIZE,), popxl.dtype.as_dtype(zeros), count)
            self.variables = []
            for i in range(count):
                if place == "remote":
                    self.variables.append(popxl.remote_variable(zeros, buffer, i, name=f"w{i}"))
                    ops.remote_store(buffer, i, ops.remote_load(buffer, i) + 1)
                elif place == "sharded":
                    variable, shard = popxl.replica_sharded_variable(zeros, name=f"w{i}")
                    self.variables.append(variable)
                    ops.var_updates.accumulate_(shard, popxl.constant(np.ones(shard.shape, dtype)))
                    ops.remote_store(buffer, i, ops.collectives.replicated_all_gather(shard))
                else:
                    self.variables.append(w := popxl.variable(zeros, name=f"w{i}"))
                    ops.add_(w, 1)
            if place == "device":
                ops.remote_store(
                    popxl.remote_buffer((), w.dtype), 0, ops.sum(ops.concat([v[:1] for v in self.variables]))
                )
            self.offset, self.seen = popxl.h2d_stream((), popxl.uint32), popxl.d2h_stream((), buffer.tensor_dtype)
            ops.host_store(self.seen, ops.remote_load(buffer, ops.host_load(self.offset))[0])
        self.session = popxl.Session(ir, "ipu_hw", weights_to_host_on_exit=False)

    def run(self, offset=0):
        return self.session.run({self.offset: np.full(2, offset, np.uint32)})[self.seen]

    def fail(self):
        with pytest.raises(popart.poplar_application_runtime_error, match="offset 9"):
            self.run(offset=9)

    def values(self):
        return [np.unique(x).item() for x in self.session.get_tensors_data(self.variables).values()]


places = pytest.mark.parametrize("place", ["device", "sharded", "remote"])


@places
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_failed_run_is_undone(place, dtype):
    counters = Counters(place, dtype=dtype)
    with counters.session:
        counters.fail()
        counters.run()
        counters.fail()
        assert counters.values() == [1, 1]
        counters.run()
        assert counters.values() == [2, 2]


def buffer_counter():
    """Return a session whose runs add 1 to a buffer that holds no variable, and a function that runs it."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer, offset = popxl.remote_buffer((SIZE,), popxl.float32), popxl.h2d_stream((), popxl.uint32)
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 1)
        ops.host_store(seen := popxl.d2h_stream((), popxl.float32), ops.remote_load(buffer, ops.host_load(offset))[0])
    session = popxl.Session(ir)
    return session, lambda at: session.run({offset: np.uint32(at)})[seen]


@pytest.mark.parametrize("runs", [0, 1])
def test_a_store_to_a_plain_buffer_is_undone_too(runs):
    session, run = buffer_counter()
    with session:
        for _ in range(runs):
            run(0)
        with pytest.raises(popart.poplar_application_runtime_error, match="offset 9"):
            run(9)
        assert run(0) == runs + 1


def test_past_the_budget_a_plain_buffer_starts_again_from_zeros(monkeypatch):
    monkeypatch.setenv("POPREP_UNDO_MB", "0")
    session, run = buffer_counter()
    with session:
        run(0)
        with pytest.raises(popart.poplar_application_runtime_error, match="offset 9"):
            run(9)
        with pytest.raises(popart.popart_runtime_error, match=r"entry 0 of remote buffer \d"):
            run(0)
        session.weights_from_host()
        assert run(0) == 1


@places
@pytest.mark.parametrize("remedy", ["weights", "checkpoint"])
def test_past_the_budget_a_failed_run_is_refused_until_its_state_is_written(place, remedy, monkeypatch, tmp_path):
    monkeypatch.setenv("POPREP_UNDO_MB", "4")
    counters = Counters(place, count=3)
    with counters.session as session:
        counters.run()
        poprep.save_checkpoint(session, tmp_path / "state.h5")
        assert counters.values() == [1, 1, 1]
        counters.run()
        counters.fail()
        for call in (counters.run, counters.values, lambda: poprep.save_checkpoint(session, tmp_path / "state.h5")):
            with pytest.raises(popart.popart_runtime_error, match=REFUSAL):
                call()
        if remedy == "weights":
            session.weights_from_host()
        else:
            poprep.load_checkpoint(session, tmp_path / "state.h5")
        counters.run()
        assert counters.values() == [2, 2, 2]


@places
def test_writing_only_some_of_what_was_lost_is_not_enough(place, monkeypatch):
    monkeypatch.setenv("POPREP_UNDO_MB", "0")
    counters = Counters(place)
    with counters.session as session:
        counters.run()
        counters.fail()
        with pytest.raises(popart.popart_runtime_error, match=REFUSAL):
            session.write_variable_data(counters.variables[0], np.zeros(SIZE, np.float32))
            counters.run()


def test_what_a_failed_run_did_not_reach_is_kept_past_the_budget(monkeypatch):
    monkeypatch.setenv("POPREP_UNDO_MB", "0")
    ir = popxl.Ir()
    with ir.main_graph:
        w, offset = popxl.variable(np.zeros(SIZE, np.float32)), popxl.h2d_stream((), popxl.uint32)
        ops.add_(w, ops.remote_load(popxl.remote_buffer((), popxl.float32), ops.host_load(offset)) + 1)
    with popxl.Session(ir) as session:
        session.run({offset: np.uint32(0)})
        with pytest.raises(popart.poplar_application_runtime_error, match="offset 9"):
            session.run({offset: np.uint32(9)})
        session.run({offset: np.uint32(0)})
    assert (session.get_tensor_data(w) == 2).all()


@pytest.mark.parametrize("place", ["device", "remote"])
@pytest.mark.parametrize(("budget", "copies"), [("0", range(3)), ("128", range(8, 11))])
def test_only_the_undo_keeps_a_second_copy_of_the_state(place, budget, copies, monkeypatch):
    monkeypatch.setenv("POPREP_UNDO_MB", budget)
    monkeypatch.setenv("POPREP_THREADS", "1")
    counters = Counters(place, count=8)
    with counters.session:
        counters.run()
        tracemalloc.start()
        try:
            counters.run()  # Now the state itself is traced.
            before = tracemalloc.get_traced_memory()[0]
            tracemalloc.reset_peak()
            counters.run()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (peak - before) // (4 * SIZE) in copies


def test_the_budget_must_be_a_number(monkeypatch):
    monkeypatch.setenv("POPREP_UNDO_MB", "1 GB")
    with pytest.raises(popart.popart_exception, match="POPREP_UNDO_MB is '1 GB'"), Counters("device").session:
        pass


def interrupted_counter(signals):
    """Return a session whose run updates its variable in place and then gets Ctrl-C, and that variable."""

    class Interrupt(poprep.CustomOp):
        def infer(self, x):
            return x

        def forward(self, x):
            for _ in range(signals):
                signal.raise_signal(signal.SIGINT)
            return x

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        ops.add_(w := popxl.variable(np.zeros(SIZE, np.float32), name="w"), 1)
        ops.add_(popxl.variable(np.zeros(1, np.float32)), Interrupt()(w[:1]))
    return popxl.Session(ir), w


@pytest.fixture
def hears_ctrl_c():
    """A suite that runs in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_for_a_run_that_cannot_be_undone(monkeypatch, hears_ctrl_c):
    monkeypatch.setenv("POPREP_UNDO_MB", "0")
    session, w = interrupted_counter(1)
    with pytest.raises(KeyboardInterrupt), session:
        session.run()
    assert (session.get_tensor_data(w) == 1).all()


def test_a_second_ctrl_c_does_not_wait(monkeypatch, hears_ctrl_c):
    monkeypatch.setenv("POPREP_UNDO_MB", "0")
    session, w = interrupted_counter(2)
    with pytest.raises(KeyboardInterrupt), session:
        session.run()
    assert (session.get_tensor_data(w) == 0).all()


@pytest.mark.parametrize("size", [0, 4 * SIZE])
def test_a_file_that_changes_under_its_variable_is_refused(tmp_path, size):
    np.ones(SIZE, np.float32).tofile(path := tmp_path / "w")
    os.utime(path, (0, 0))
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(np.memmap(path, np.float32, "r"), name="w")
        ops.host_store(last := popxl.d2h_stream((), popxl.float32), w[-1])
    with popxl.Session(ir) as session:
        assert session.run()[last] == 1
        path.write_bytes(bytes(size))
        with pytest.raises(popart.popart_exception, match="has changed since the device was given the variable 'w'"):
            session.run()
