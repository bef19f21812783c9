"""A kill between any two operations on a set of files leaves the old set or the new one."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

import popart
import poprep
from poprep.checkpoints.formats.safetensors_file import write_as_safetensors
from poprep.checkpoints.interchange import open_tensors
from poprep.onnx import writing
from tests.frontends.popart.sessions import prepared, run

INDEX = Path("model.safetensors.index.json")


@pytest.fixture(autouse=True, params=["hard links", "no hard links"])
def in_folder(tmp_path, monkeypatch, request):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    (tmp_path / "live").mkdir()
    monkeypatch.chdir(tmp_path / "live")
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)


@contextmanager
def copies_at_each_operation():
    """Copy the folder before each file operation, and at the end. A copy is what a kill at that point would leave."""
    copies, live, is_copying = [], Path.cwd(), False

    def copy():
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            copies.append(shutil.copytree(live, live.with_name(f"kill-{len(copies)}")))
            is_copying = False

    def watched(function):
        return lambda *arguments, **keywords: (copy(), function(*arguments, **keywords))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "replace", "rename", "link", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(Path, "unlink", watched(Path.unlink))
        yield copies
    copy()


def check_old_and_then_new(values):
    """Each of `values` has the distinct numbers of one copy's tensors."""
    old = values.count({1})
    assert values == [{1}] * old + [{2}] * (len(values) - old) and 0 < old < len(values)


def write_shards(value, shard_bytes):
    tensors = {name: np.full(4, value, np.float32) for name in "abc"}
    write_as_safetensors(INDEX, open_tensors(tensors), shard_bytes, force=True)


@pytest.mark.parametrize("old", [16, 32, "single"])
def test_shards(old):
    def loaded(folder):
        single = folder / "model.safetensors"
        with poprep.read_checkpoint(single if single.exists() else folder / INDEX) as file:
            return {x for name in "abc" for x in file[name].tolist()}

    if old == "single":
        poprep.write_checkpoint("model.safetensors", dict.fromkeys("abc", np.ones(4, np.float32)))
    else:
        write_shards(1, old)
    for file in Path().iterdir():
        file.chmod(0o600)
    with copies_at_each_operation() as copies:
        write_shards(2, 16)
    check_old_and_then_new(list(map(loaded, copies)))
    assert {file.stat().st_mode & 0o077 for folder in copies for file in folder.iterdir()} == {0}
    names = [*(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)), INDEX.name]
    assert sorted(os.listdir()) == names

    # The next write clears away what the messiest kill left.
    live, messiest = Path.cwd(), max(copies, key=lambda folder: len(os.listdir(folder)))
    shutil.copytree(messiest, live, dirs_exist_ok=True)
    write_shards(2, 16)
    assert sorted(os.listdir()) == names


@pytest.mark.parametrize("data", ["updated in place", "over the limit"])
def test_onnx_models_with_data_files(monkeypatch, data):
    builder, size = popart.Builder(), 512
    x = builder.addInputTensor("FLOAT", [size], "x")
    weights = [builder.addInitializedInputTensor(np.ones(size, np.float32), name) for name in "abc"]
    total = builder.aiOnnx.mul([x, builder.aiOnnx.sum(weights)])
    loss = builder.aiGraphcore.identityloss([total], popart.ReductionType.Sum)
    if data == "updated in place":
        for name in "ab":
            builder.saveInitializersExternally([name], f"{name}.data")
    else:
        monkeypatch.setattr(writing, "LARGEST_MODEL", 4096)
    session = prepared(builder, [loss], loss=loss)
    session.modelToHost("model.onnx")
    count = len(os.listdir())
    run(session, x=np.full(size, -1, np.float32))
    with copies_at_each_operation() as copies:
        session.modelToHost("model.onnx")
    models = [onnx.load(folder / "model.onnx").graph.initializer for folder in copies]
    check_old_and_then_new([{x for t in model for x in onnx.numpy_helper.to_array(t).tolist()} for model in models])
    assert len(os.listdir()) == count
