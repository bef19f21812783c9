"""A job whose variables together cannot fit is refused before it allocates. The values here are sparse files."""

import gc
import resource
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import popart
import popxl
from ipusim.graph import Ir
from ipusim.lowering import lower
from ipusim.ops.elementwise import Add
from ipusim.ops.transfer import RemoteStore
from ipusim.state import RemoteBuffer, Variable
from ipusim.types import TensorType
from ipusim.value import constant
from poprep.session import capacity
from poprep.testing import run_on_ranks
from poprep_collectives import Grouping, Layout
from poprep_collectives.host import MemoryLimit
from poprep_collectives.launcher import Launch
from tests.running import in_place

GIB = 2**30
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Check 8 replicas with 16 float16 variables, each of 1/16 GiB on a replica, on a host of `gib` GiB."""

    def check(gib, group=1, shards=1, ranks=1, here=1, written=True, mapped=True, remote=False, per_process=False):
        limit = MemoryLimit("this host", int(gib * GIB), 1 if per_process else here, per_process)
        monkeypatch.setattr(MemoryLimit, "in_use", lambda self: 0)
        monkeypatch.setattr(capacity, "memory_limits", lambda ranks=1: [limit] * (ranks == here))
        monkeypatch.setattr(capacity, "host_memory", lambda: 1 << 60)
        monkeypatch.setattr(capacity, "owning_launch", lambda: Launch("Hydra", 0, ranks, 0, here))
        ir, host, elements = Ir(8), {}, GIB // 32
        type = TensorType((elements,), np.dtype(np.float16), (shards * elements,) if shards > 1 else ())
        ir.buffers[0] = RemoteBuffer(0, type, 16)
        with ir.main.building():
            for i in range(16):
                place = (0, i) if remote else None
                variable = Variable(f"w{i}", type, Grouping.strided(8, 1, group), shards, shards > 1, remote=place)
                data = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=variable.host_shape)
                host[variable.name] = np.asarray(data) if mapped else np.broadcast_to(np.float16(0), data.shape)
                w = ir.main.add_variable(variable, host[variable.name])
                if written and not remote:
                    in_place(Add(), w, w)
            if written and remote:
                RemoteStore(0).apply(constant(np.zeros((), np.uint32)), w)
        capacity.check_capacity(lower(ir), Layout(8, ranks), host)

    return check


def refusal(check, *args, **options):
    with pytest.raises(popart.popart_exception) as error:
        check(*args, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("options", "gib"),
    [
        ({}, 8),
        ({"group": 8}, 1),
        ({"group": 4, "shards": 2}, 4),
        ({"ranks": 4}, 2),
        ({"ranks": 4, "here": 2}, 4),
        ({"group": 8, "ranks": 4, "here": 4}, 4),
        ({"ranks": 4, "here": 4, "per_process": True}, 2),
        ({"remote": True}, 8),
        ({"mapped": False, "written": False}, 8),
    ],
)
def test_a_host_holds_its_ranks_distinct_values_at_their_own_width(check, options, gib):
    check(gib, **options)
    assert f"{gib:.2f} GiB" in refusal(check, gib - 0.01, **options)


@pytest.mark.parametrize(
    ("gib", "options", "advice"),
    [
        (6, {}, "2 ranks on 2 hosts like this one would fit, with 4.00 GiB of variables each"),
        (5, {}, "4 ranks on 4 hosts like this one would fit, with 2.00 GiB"),
        (3, {"per_process": True}, "4 ranks on this host would fit, with 2.00 GiB"),
        (3, {"group": 8, "ranks": 4, "here": 4}, "1 rank on this host would fit"),
        (1.2, {}, "No number of ranks is sure to fit: with one replica, a rank still has 1.00 GiB"),
    ],
)
@pytest.mark.slow
def test_the_refusal_names_what_would_fit(check, gib, options, advice):
    assert advice in refusal(check, gib, **options)


@pytest.mark.parametrize("remote", [False, True])
def test_mapped_values_that_are_never_written_take_nothing(check, remote):
    check(0.1, written=False, remote=remote)
    refusal(check, 0.1, remote=remote)


def test_remote_variables_in_files_need_the_disk_instead(check, monkeypatch, tmp_path):
    assert "POPREP_REMOTE_FOLDER" in refusal(check, 1, remote=True)
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=5 * GIB))
    check(1, remote=True, ranks=2)
    assert "take 8.00 GiB" in refusal(check, 1, remote=True, ranks=2, here=2)


def test_files_are_no_remedy_for_shards_on_the_chip(monkeypatch, tmp_path):
    monkeypatch.setenv("POPREP_REMOTE_FOLDER", str(tmp_path))
    monkeypatch.setattr(capacity, "memory_limits", lambda ranks=1: [MemoryLimit("this host", GIB // 2)])
    monkeypatch.setattr(capacity, "host_memory", lambda: 1 << 60)
    ir = popxl.Ir(2)
    with ir.main_graph:
        _, shard = popxl.replica_sharded_variable(np.memmap(tmp_path / "sparse", np.float32, "w+", shape=GIB // 4))
        shard += 1
    message = refusal(popxl.Session(ir, "ipu_hw").__enter__)
    assert "1.00 GiB" in message and "POPREP_REMOTE_FOLDER" not in message


def test_the_check_can_be_turned_off(check, monkeypatch):
    monkeypatch.setenv("POPREP_MEMORY_CHECK", "0")
    check(1)
    monkeypatch.setenv("POPREP_MEMORY_CHECK", "never")
    assert "Set it to 0" in refusal(check, 100)


@on_linux
def test_freed_memory_does_not_count_as_in_use():
    limit = MemoryLimit("", 0, counts="data")
    gc.collect()
    before = limit.in_use()
    arrays = [np.ones(1 << 16, np.uint8) for _ in range(1024)]
    assert limit.in_use() - before > 60 << 20
    del arrays[:-1]  # The last keeps the heap from shrinking.
    assert limit.in_use() - before < 8 << 20


@on_linux
@pytest.mark.slow
def test_ranks_under_a_ulimit_are_refused_and_do_not_run_out(tmp_path):
    np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(8, 1 << 22))

    def attach():
        ir, data = popxl.Ir(8), np.memmap(tmp_path / "sparse", np.float32, "r+", shape=(8, 1 << 22))
        with ir.main_graph:
            for _ in range(32):
                popxl.ops.add_(popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=1)), 1.0)
        messages = []
        for which, field in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):
            former = resource.getrlimit(which)
            resource.setrlimit(which, (getattr(psutil.Process().memory_info(), field) + 3 * GIB // 2, former[1]))
            with pytest.raises(popart.popart_exception) as error, popxl.Session(ir, "ipu_hw"):
                pass
            resource.setrlimit(which, former)
            messages.append(str(error.value))
        return messages

    for rank, messages in enumerate(run_on_ranks(attach, 2, env={"POPREP_THREADS": 1})):
        for flag, message in zip("dv", messages, strict=True):
            assert f"2.00 GiB (2,147,483,648 bytes) on rank {rank} of 2" in message
            assert f"by ulimit -{flag}" in message
            assert "4 ranks on this host would fit" in message
