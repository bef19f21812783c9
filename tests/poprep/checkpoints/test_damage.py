"""Kills, full disks, flipped bytes and files that are not what they should be."""

import json
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest

import popart
import poprep
from tests.poprep.checkpoints.sessions import as_bytes, damage, flip, holding, make, on_device

VALUES = {"a": np.arange(6, dtype=np.float32), "b": np.arange(3, dtype=np.int32)}


@pytest.fixture
def path(tmp_path):
    poprep.save_checkpoint(holding(VALUES)[0], tmp_path / "state.h5", {"note": np.arange(2)})
    return tmp_path / "state.h5"


def blank():
    return holding({name: np.zeros_like(value) for name, value in VALUES.items()})[0]


def rewrite_manifest(path, change):
    with h5py.File(path, "r+") as file:
        manifest = json.loads(file.pop("manifest")[...].tobytes())
        change(manifest)
        data = json.dumps(manifest).encode()
        file.create_dataset("manifest", data=np.frombuffer(data, np.uint8)).attrs["crc32"] = zlib.crc32(data)


def test_any_flipped_byte_is_an_error_that_names_the_file(path):
    session = blank()
    for offset in range(path.stat().st_size):
        flip(path, offset)
        with pytest.raises(poprep.DamagedFileError, match=r"state\.h5"):
            poprep.load_checkpoint(session, path)
        flip(path, offset)
    assert poprep.load_checkpoint(session, path)["note"].tolist() == [0, 1]


def test_a_truncated_file_is_an_error_that_names_it(path):
    data = path.read_bytes()
    for size in (*range(0, len(data), 97), len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(poprep.DamagedFileError, match=r"state.h5.*damaged"):
            poprep.read_checkpoint(path)


def test_damage_to_the_last_tensor_leaves_the_first_unloaded(path):
    damage(path, "variables/b")
    with blank() as session:
        before = on_device(session)
        with pytest.raises(poprep.DamagedFileError, match="'variables/b' fails its checksum"):
            poprep.load_checkpoint(session, path)
        assert on_device(session) == as_bytes(session._core.host) == before
    file = poprep.read_checkpoint(path)
    assert file["a"].tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(poprep.DamagedFileError, match="checksum"):
        file["b"]


def test_a_newer_version_is_refused_as_such(path):
    rewrite_manifest(path, lambda manifest: manifest.update(version=3, datasets=None))
    with pytest.raises(popart.popart_exception, match="format version 3, which is newer") as error:
        poprep.read_checkpoint(path)
    assert not isinstance(error.value, poprep.DamagedFileError)


def test_files_of_other_kinds_are_refused_as_such(path, tmp_path):
    session = make()
    with pytest.raises(popart.popart_exception, match=r"kind 'checkpoint'.*load_checkpoint"):
        session.loadExecutable(path)
    path.unlink()
    session.compileAndExport(path)
    with pytest.raises(popart.popart_exception, match=r"kind 'executable'.*loadExecutable"):
        poprep.load_checkpoint(session, path)
    h5py.File(path, "w").close()
    with pytest.raises(popart.popart_exception, match=r"not a poprep checkpoint.*another program's HDF5"):
        poprep.read_checkpoint(path)
    np.savez(tmp_path / "weights.npz", a=np.zeros(999))
    with pytest.raises(popart.popart_exception, match=r"not a poprep checkpoint.*poprep convert"):
        session.loadExecutable(tmp_path / "weights.npz")


@pytest.mark.parametrize("form", ["link", "external", "virtual", "unallocated", "objects"])
def test_data_is_read_only_from_within_the_file(path, tmp_path, form):
    other = str(tmp_path / "other")
    with h5py.File(other, "w") as file:
        file["a"] = VALUES["a"]
    with h5py.File(path, "r+") as file:
        del file["variables/a"]
        if form == "link":
            file["variables/a"] = h5py.ExternalLink(other, "a")
        elif form == "external":
            file.create_dataset("variables/a", (6,), "f4", external=[(other, 0, 24)])
        elif form == "virtual":
            layout = h5py.VirtualLayout((6,), "f4")
            layout[:] = h5py.VirtualSource(other, "a", (6,))
            file.create_virtual_dataset("variables/a", layout)
        elif form == "unallocated":
            file.create_dataset("variables/a", (1 << 40,), "f4")
        else:
            file["variables/a"] = np.ones((6, 8), np.uint8)
    listed = {"unallocated": {"shape": [1 << 40]}, "objects": {"dtype": "object"}}.get(form, {})
    rewrite_manifest(path, lambda manifest: manifest["datasets"]["variables/a"].update(listed))
    with pytest.raises(popart.popart_exception, match=r"is a link|within the file|dtype object"):
        poprep.read_checkpoint(path)


# One process, which forks for each point: starting Python so often would take minutes.
INTERRUPTED = """
import itertools, os, resource, signal, sys
import numpy as np, popart, poprep
from tests.poprep.checkpoints.sessions import holding

manager = poprep.CheckpointManager(sys.argv[1], keep=1)
old, new = (holding({name: np.full(3000, value, np.float32) for name in "abc"})[0] for value in (1, 2))
probe, variables = holding({name: np.zeros(3000, np.float32) for name in "abc"})

def restored():
    step, metadata = manager.restore(probe)
    (value,) = {x for v in variables.values() for x in probe.get_tensor_data(v).tolist()}
    assert step == metadata == value
    return step

def die_at(point):
    calls = itertools.count()
    def profile(frame, event, function):
        is_ours = os.path.basename(frame.f_code.co_filename) in ("writer.py", "files.py", "manager.py")
        if is_ours and event in ("call", "c_return") and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(profile)

def kills():
    for point in itertools.count(0, 6):
        manager.path(2).unlink(missing_ok=True)
        manager.save(old, 1, 1)
        assert os.listdir(manager.folder) == [manager.path(1).name]
        if not (child := os.fork()):
            die_at(point)
            manager.save(new, 2, 2)
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            return
        print(restored(), "leftover" if list(manager.folder.glob(".*")) else "clean")

def full_disk():
    size = manager.save(old, 1, 1).stat().st_size
    for limit in np.linspace(0, size - 1, 21, dtype=int).tolist():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            manager.save(new, 1, 2)
        except popart.popart_exception as error:
            print(restored(), os.listdir(manager.folder) == [manager.path(1).name], "has room" in str(error))

globals()[sys.argv[2]]()
"""


def interrupted(folder, how):
    result = subprocess.run([sys.executable, "-c", INTERRUPTED, folder, how], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    outcomes = interrupted(tmp_path, "kills")
    assert len(outcomes) > 30
    assert list(dict.fromkeys(outcomes)) == ["1 clean", "1 leftover", "2 clean"]


def test_a_full_disk_is_an_error_and_leaves_the_previous_file_whole(tmp_path):
    assert interrupted(tmp_path, "full_disk") == ["1 True True"] * 21
