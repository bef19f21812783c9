"""A file gets the format that its name says, is read as what it holds, and is never replaced by another format."""

import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy

import popart
import poprep
from poprep.cli import main
from tests.poprep.checkpoints.sessions import counting, holding, make, mlp, on_device, ready, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

W = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {name: open(name, "rb").read() for name in os.listdir()}


def write_foreign(format, name):
    with open(name, "w+b") as stream:
        if format == "hdf5":
            with h5py.File(stream, "w") as file:
                file["w"] = W
        elif format == "torchscript":
            with zipfile.ZipFile(stream, "w") as archive:
                archive.writestr("model/constants.pkl", pickle.dumps(()))
        else:
            {
                "safetensors": lambda: stream.write(safetensors.numpy.save({"w": W})),
                "npz": lambda: np.savez_compressed(stream, w=W),
                "onnx": lambda: stream.write(mlp()[0]),
                "npy": lambda: np.save(stream, W),
                "pickle": lambda: pickle.dump({}, stream),
            }[format]()


@pytest.mark.parametrize("wait", [True, False])
def test_a_session_saved_as_safetensors_resumes(wait):
    saved, session = ready(make(replicas=2, shard=True)), ready(make(mlp(seed=1)))
    steps(saved, 0, 2)
    write_foreign("safetensors", "a.safetensors")
    poprep.save_checkpoint(saved, "a.safetensors", {"epoch": 1}, wait=wait)
    assert poprep.load_checkpoint(session, "a.safetensors") == {"epoch": 1}
    assert on_device(session) == on_device(saved)
    assert (safetensors.numpy.load_file("a.safetensors")["Step___w1"], os.listdir()) == (2, ["a.safetensors"])


def test_tensors_are_written_in_the_format_of_the_name():
    poprep.write_checkpoint("a.npz", {"w": W})
    poprep.write_checkpoint("a.safetensors.index.json", {"w": W})
    assert np.load("a.npz")["w"].tolist() == [1, 2, 3]
    assert safetensors.numpy.load_file("a-00001-of-00001.safetensors")["w"].tolist() == [1, 2, 3]


def test_a_format_that_would_lose_something_is_refused():
    with counting(2, drift=True)[0] as session:
        session.run()
        for name, message in {
            "a.safetensors": "other replicas' values",
            "a.npz": "metadata",
            "a.onnx": "graph",
        }.items():
            with pytest.raises(popart.popart_exception, match=message):
                poprep.save_checkpoint(session, name, "note")
    assert not os.listdir()


@pytest.mark.parametrize("format", ["safetensors", "npz", "onnx", "npy", "pickle", "torchscript", "hdf5"])
def test_a_sound_file_is_neither_replaced_nor_called_damaged(format):
    write_foreign(format, "model.ckpt")
    before, is_read = contents(), format in ("safetensors", "npz", "onnx")
    with pytest.raises(popart.popart_exception, match="holds another format"):
        poprep.write_checkpoint("model.ckpt", {"w": W})
    assert (contents(), main(["verify", "model.ckpt"])) == (before, 0 if is_read else 2)
    if is_read:
        assert list(poprep.read_checkpoint("model.ckpt")) == (["w1", "w2"] if format == "onnx" else ["w"])
        os.truncate("model.ckpt", os.path.getsize("model.ckpt") - 9)
        assert main(["verify", "model.ckpt"]) == 1
    else:
        with pytest.raises(popart.popart_exception) as caught:
            poprep.read_checkpoint("model.ckpt")
        assert not isinstance(caught.value, poprep.DamagedFileError)


@pytest.mark.parametrize("method", ["modelToHost", "saveExecutable"])
def test_a_checkpoint_is_not_replaced_by_a_model_or_an_executable(method):
    poprep.save_checkpoint(session := ready(make()), "state.h5")
    before = contents()
    with pytest.raises(popart.popart_exception, match="holds another format"):
        getattr(session, method)("state.h5")
    assert contents() == before


def test_shards_never_hide_behind_a_single_file():
    write_foreign("safetensors", "model.safetensors")
    poprep.write_checkpoint("a.h5", {"w": -W})
    with pytest.raises(popart.popart_exception, match="Loaders would read"):
        poprep.write_checkpoint("model.safetensors.index.json", {"w": -W})
    assert main(["convert", "a.h5", "model.safetensors.index.json"]) == 2
    assert sorted(os.listdir()) == ["a.h5", "model.safetensors"]
    assert main(["convert", "a.h5", "model.safetensors.index.json", "--force"]) == 0
    assert sorted(os.listdir()) == ["a.h5", "model-00001-of-00001.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize("size", [0, 1 << 19])
@pytest.mark.parametrize("name", ["a.h5", "a.safetensors", "a.npz"])
def test_a_file_that_changes_raises_in_a_reader_and_leaves_a_session_alone(name, size):
    poprep.write_checkpoint(name, {"w": np.ones(1 << 16, np.float32)})
    os.utime(name, (0, 0))
    session, variables = holding({"w": np.zeros(1 << 16, np.float32)})
    poprep.load_checkpoint(session, name)
    with poprep.read_checkpoint(name) as file:
        with open(name, "wb") as stream:
            stream.write(bytes(size))
        with pytest.raises(popart.popart_exception, match=name):
            file["w"]
    with session:
        session.run()
    assert session.get_tensor_data(variables["w"]).all()
