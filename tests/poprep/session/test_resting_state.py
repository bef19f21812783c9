"""Where and how wide a rank keeps its state between runs. Sizes are those that Python's allocator traces."""

import errno
import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.engine import store
from ipusim.kernels import calls
from poprep.host import arrays as host_arrays
from poprep.session import core_of, device_variables
from poprep.testing import run_on_ranks
from popxl import ops

SIZE, COUNT = 1 << 18, 6
ELEMENTS = SIZE * COUNT


@contextmanager
def tracing():
    """Yield a function that gives the bytes which NumPy has allocated in the block, and still holds."""
    arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    arrays += [tracemalloc.Filter(False, calls.__file__)]  # Each thread's scratch space for kernels.
    tracemalloc.start()
    try:
        yield lambda: sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(arrays).traces)
    finally:
        tracemalloc.stop()


def negating(values, remote=False, dtype=None):
    """Return a session that negates a variable for each of `values`, and those variables."""
    ir, variables = popxl.Ir(), []

    def negated(x):
        if x.dtype != popxl.float8_143:
            return -x
        scale = popxl.constant(0, popxl.int32)
        return ops.pow2scale_cast_to_fp8(-ops.pow2scale_cast_from_fp8(x, scale, popxl.float16), scale, x.dtype)

    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((SIZE,), dtype or popxl.dtype.as_dtype(values), len(values)) if remote else None
        for i, value in enumerate(values):
            if remote:
                variables.append(popxl.remote_variable(value, buffer, i, dtype))
                ops.remote_store(buffer, i, negated(ops.remote_load(buffer, i)))
            else:
                variables.append(w := popxl.variable(value, dtype))
                ops.var_updates.copy_var_update_(w, negated(w))
    return popxl.Session(ir, "ipu_hw"), variables


def small_integers(dtype=np.float32):
    return (np.arange(ELEMENTS) % 7 + 1).astype(dtype).reshape(COUNT, SIZE)


def in_file(values, path):
    values.tofile(path)
    return np.memmap(path, values.dtype, "r+", shape=values.shape)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("dtype", "width"), [(popxl.float16, 2), (popxl.float8_143, 1)], ids=["float16", "float8"])
def test_narrow_state_rests_at_its_own_width_unless_it_is_small(dtype, width, remote, monkeypatch):
    values = small_integers(np.float16)
    if width == 1:
        values = popxl.fp8_utils.host_pow2scale_cast_to_fp8(values, dtype, 0, False)
    results = []
    for wide_bytes, expected in ((4 * ELEMENTS, 4), (4 * ELEMENTS - 1, width)):
        monkeypatch.setattr(store, "_WIDE_BYTES", wide_bytes)
        session, variables = negating(values, remote, dtype)
        with tracing() as held, session:
            assert round(held() / ELEMENTS, 1) == expected
            session.run()
            assert round(held() / ELEMENTS, 1) == expected
        results.append(np.stack([session.get_tensor_data(x) for x in variables]).view(np.uint8))
    signs = np.tile(np.uint8([0] * (width - 1) + [0x80]), SIZE)
    assert (results[0] == values.view(np.uint8) ^ signs).all() and (results[1] == results[0]).all()


@pytest.mark.parametrize("remote", [False, True])
def test_a_mapped_variable_is_copied_only_when_it_is_written(remote, tmp_path):
    file = in_file(small_integers(), tmp_path / "w")
    session, _ = negating(file, remote)
    with tracing() as held, session:
        assert held() < SIZE
        session.run()
        assert round(held() / file.nbytes, 1) == 1 and (file == small_integers()).all()
    assert (np.fromfile(tmp_path / "w", np.float32) == -small_integers().ravel()).all()


def sharded_model(data):
    """Four groups of two replicas each. A rank of four has the same shard of two groups, so no adjacent rows."""
    ir = popxl.Ir(8)
    with ir.main_graph:
        grouping = ir.replica_grouping(stride=4, group_size=2)
        variable, shard = popxl.replica_sharded_variable(data, replica_grouping=grouping)
        whole = ops.collectives.replicated_all_gather(shard, group=grouping) * 1
        ops.host_store(ends := popxl.d2h_stream((3,), shard.dtype), ops.concat([shard[:1], shard[-1:], whole[-1:]]))
    return ir, variable, shard, ends


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.slow
def test_ranks_read_their_shards_from_the_file(dtype, tmp_path):
    values = small_integers(dtype)[:4]
    values.tofile(tmp_path / "w")

    def read():
        ir, _, _, ends = sharded_model(np.memmap(tmp_path / "w", dtype, "r", shape=(4, SIZE)))
        with tracing() as held, popxl.Session(ir, "ipu_hw") as session:
            outputs = session.run()[ends]
            poprep.save_checkpoint(session, tmp_path / "state.h5")
            return held(), outputs

    for held, outputs in run_on_ranks(read, 4):
        assert held < SIZE
        shards = values.reshape(4, 2, -1).swapaxes(0, 1).reshape(8, -1)
        np.testing.assert_array_equal(outputs.T, [shards[:, 0], shards[:, -1], np.tile(values[:, -1], 2)])
    with poprep.read_checkpoint(tmp_path / "state.h5") as saved:
        np.testing.assert_array_equal(*saved.values(), values)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_one_rank_gathers_shards_that_lie_apart_in_the_file(dtype, tmp_path):
    ir, _, _, ends = sharded_model(in_file(values := small_integers(dtype)[:4], tmp_path / "w"))
    with popxl.Session(ir, "ipu_hw") as session:
        np.testing.assert_array_equal(session.run()[ends][:, -1], np.tile(values[:, -1], 2))


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_sharded_variable_is_held_once_and_in_memory(with_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(tmp_path) * with_folder)
    ir, variable, shard, _ = sharded_model(values := small_integers()[:4])
    with ir.main_graph:
        shard += 1
    with tracing() as held, popxl.Session(ir, "ipu_hw") as session:
        for runs in (1, 2):
            session.run()
            assert round(held() / values.nbytes, 1) == 1
            np.testing.assert_array_equal(session.get_tensor_data(variable), values + runs)


def test_a_sharded_variable_s_file_is_not_the_device_s_once_it_is_handed_out(tmp_path):
    ir, variable, _, ends = sharded_model(in_file(np.ones((4, 64), np.float32), tmp_path / "w"))
    with popxl.Session(ir, "ipu_hw") as session:
        session.get_tensor_data(variable)[...] = 5
        assert (session.run()[ends] == 1).all()


@pytest.mark.parametrize("remote", [False, True])
def test_a_copy_of_a_mapped_variable_does_not_follow_its_file(remote, tmp_path):
    ir, file = popxl.Ir(), in_file(np.ones(64, np.float32), tmp_path / "w")
    with ir.main_graph, popxl.in_sequence():
        w, zeros = popxl.variable(file), np.zeros(64, np.float32)
        if remote:
            former = popxl.remote_variable(zeros, buffer := popxl.remote_buffer((64,), popxl.float32))
            ops.remote_store(buffer, 0, w)
        else:
            ops.var_updates.copy_var_update_(former := popxl.variable(zeros), w)
        w += 1
    with popxl.Session(ir) as session:
        session.run()
    assert (file == 2).all() and (session.get_tensor_data(former) == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_remote_buffers_rest_in_nameless_files_of_the_chosen_folder(dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(folder := tmp_path / "made on demand"))
    session, variables = negating(values := small_integers(dtype), remote=True)
    with tracing() as held, session:
        for _ in range(3):
            session.run()
            assert held() < SIZE
        assert list(folder.iterdir()) == []
    np.testing.assert_array_equal([session.get_tensor_data(x) for x in variables], -values, strict=True)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc to find a file that has no name")
def test_the_disk_gets_back_the_space_of_replaced_entries(monkeypatch, tmp_path):
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(tmp_path))
    session, _ = negating(values := small_integers(), remote=True)
    with session:
        for _ in range(4):
            session.run()
        links = [entry.path for entry in os.scandir("/proc/self/fd")]
        files = [os.stat(x) for x in links if os.path.exists(x) and os.readlink(x).startswith(str(tmp_path))]
        used = sum({file.st_ino: 512 * file.st_blocks for file in files}.values())
    assert values.nbytes <= used < 2.5 * values.nbytes  # The host's copies may be there too.


def test_a_full_disk_fails_the_run_and_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(tmp_path))
    session, variables = negating(values := small_integers(), remote=True)
    write, room = os.pwrite, iter(range(2))

    def filling(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    with session, monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", filling)
        with pytest.raises(popart.popart_runtime_error, match=r"No space left.*POPREP_REMOTE_FOLDER"):
            session.run()
    np.testing.assert_array_equal([session.get_tensor_data(x) for x in variables], values)


def test_the_folder_cannot_be_a_file(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(tmp_path / "file"))
    with pytest.raises(popart.popart_exception, match="cannot be made a folder"), negating(small_integers())[0]:
        pass


def test_host_copies_past_the_allowance_are_in_files(monkeypatch):
    monkeypatch.setattr(host_arrays, "_ALLOWANCE", 8 * SIZE)
    values = small_integers()
    with tracing() as held:
        session, variables = negating(values)
        assert held() < 9 * SIZE
    with session:
        session.run()
    np.testing.assert_array_equal([session.get_tensor_data(x) for x in variables], -values)


def test_a_session_that_is_only_reported_on_makes_no_engine(monkeypatch):
    made, make = [], device_variables.Engine
    monkeypatch.setattr(device_variables, "Engine", lambda *arguments: made.append(1) or make(*arguments))
    session, _ = negating(small_integers())
    assert str(poprep.report(session)) and not made
    with session:
        session.run()
    assert made == [1] and core_of(session).runs == 1
