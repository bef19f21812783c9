import json
import os
import sys

import numpy as np
import onnx
import pytest
import safetensors

import popart
import poprep
import popxl
from poprep.checkpoints.interchange import write_checkpoint
from poprep.cli import main
from tests.poprep.checkpoints.sessions import as_bytes, counting, damage, holding, make, mlp, on_device, ready, steps


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status, output = main(words), capsys.readouterr()
        return status, output.out + output.err

    return call


def save(name, metadata=None, **values):
    poprep.save_checkpoint(holding(values)[0], name, metadata)


def test_inspect_describes_a_checkpoint(cli):
    metadata = {"epoch": np.int64(3), "loss": float("nan"), "order": np.arange(99, dtype=np.int32)}
    save("a.h5", metadata, **{"w\x1b[2J": np.zeros((2, 3), np.float16)})
    summary = json.loads(cli("inspect", "--json", "a.h5")[1])
    assert (summary["kind"], summary["version"], summary["replicas"]) == ("checkpoint", 2, 1)
    assert summary["metadata"] == {"epoch": 3, "loss": "nan", "order": "int32[99]"}
    row = {"dtype": "float16", "shape": [2, 3], "bytes": 12, "role": "weight", "groups": 1, "per_replica": False}
    assert summary["tensors"] == {"w\x1b[2J": row}
    status, text = cli("inspect", "a.h5")
    assert (status, text.splitlines()[-1].split()[:2]) == (0, ["'w\\x1b[2J'", "float16"])


def test_inspect_describes_an_executable(cli):
    session = make(replicas=2)
    session.compileAndExport(".")
    summary = json.loads(cli("inspect", "executable.popef", "--json")[1])
    assert (summary["kind"], summary["hash"]) == ("executable", str(poprep.executable_info(session).hash))
    assert (summary["metadata"]["ipus"], summary["tensors"]["w1"]["shape"]) == (2, [5, 7])
    assert ["compiled", "true"] in map(str.split, cli("inspect", "executable.popef")[1].splitlines())


def test_verify_finds_the_damaged_file(cli):
    for name in ("good", "bad"):
        save(name, w=np.ones(3, np.float32))
    damage("bad", "variables/w")
    assert cli("verify", "good")[0] == 0
    status, text = cli("verify", "bad", "good")
    assert status == 1 and "'bad' is damaged" in text and "good: OK" in text


def test_verify_takes_a_managers_folder(cli):
    os.mkdir("run")
    assert cli("verify", "run")[0] == 2
    for step in (1, 2):
        save(f"run/step-{step}.h5", w=np.ones(3, np.float32))
    assert cli("verify", "run")[0] == 0
    damage("run/step-1.h5", "variables/w")
    status, text = cli("verify", "run")
    assert status == 1 and "step-1.h5' is damaged" in text and "step-2.h5: OK" in text


def test_diff_reports_each_tensor_that_is_beyond_the_tolerances(cli):
    odd = np.array([np.nan, np.inf], np.float32)
    save("a", near=np.float32([1, 100]), odd=odd, nan=odd, shape=odd, old=odd)
    save("b", near=np.float32([1, 101]), odd=odd, nan=np.ones_like(odd), shape=odd[:1])
    status, text = cli("diff", "a", "b")
    assert (status, text.splitlines()) == (
        1,
        [
            "near: 1 of 2 elements differ, by up to 1",
            "nan: 2 of 2 elements differ, by up to nan",
            "shape: float32[2] against float32[1]",
            "old: only in a",
            "4 of 5 tensors differ",
        ],
    )
    for tolerance, is_enough in {
        "--atol=1": True,
        "--atol=0.9": False,
        "--rtol=0.01": True,
        "--rtol=1e-3": False,
    }.items():
        assert ("near" not in cli("diff", "a", "b", tolerance)[1]) == is_enough
    assert cli("diff", "a", "a") == (0, "All 5 tensors match\n")
    with pytest.raises(SystemExit, match="2"):
        cli("diff", "a", "b", "--atol=-1")


def test_diff_sees_other_replicas_and_the_low_bits_of_integers(cli):
    with counting(2, drift=True)[0] as session:
        poprep.save_checkpoint(session, "before")
        session.run()
        poprep.save_checkpoint(session, "after")
    assert "v: in the values kept per replica, 7 of 14" in cli("diff", "before", "after")[1]
    np.savez("a.npz", n=2**60)
    np.savez("b.npz", n=2**60 + 1)
    assert cli("diff", "a.npz", "b.npz")[0] == 1


@pytest.mark.parametrize("other", ["b.npz", "b.onnx", "b.safetensors", "new/b.safetensors.index.json", "B.NPZ", "b.h5"])
def test_convert_round_trips(cli, other):
    f8 = np.array([1, 200], np.uint8).view(popxl.float8_143.as_numpy())
    save("a.h5", **{"file": np.float32(2), "a/b.npy": np.ones((2, 0), np.int32), "f8": f8, "on": np.array([True])})
    assert cli("convert", "a.h5", other)[0] == cli("convert", other, "c.h5")[0] == cli("diff", "a.h5", other)[0] == 0
    assert as_bytes(poprep.read_checkpoint("c.h5")) == as_bytes(poprep.read_checkpoint("a.h5"))


def test_converted_files_resume_training(cli):
    (proto, loss), saved = mlp(), ready(make(replicas=2))
    steps(saved, 0, 2)
    poprep.save_checkpoint(saved, "a.h5", "note")
    onnx.save(onnx.load_from_string(proto), "model.onnx")
    status, text = cli("convert", "a.h5", "trained.onnx", "--model", "model.onnx")
    assert status == 0 and "no place for the metadata" in text
    from_onnx = ready(make(("trained.onnx", loss)), seed=saved.getRandomSeed())
    assert on_device(from_onnx) == on_device(saved)
    cli("convert", "trained.onnx", "b.h5")
    session = ready(make(), seed=saved.getRandomSeed())
    poprep.load_checkpoint(session, "b.h5")
    assert on_device(session) == on_device(saved)
    poprep.load_checkpoint(make(optimizer=None, constantWeights=False), "b.h5")
    cli("convert", "a.h5", "a.npz")
    assert np.load("a.npz")["Step___w1"] == 2


def test_a_models_fixed_initializers_must_match_rather_than_load(cli):
    def session(shape):
        builder = popart.Builder()
        w = builder.addInitializedInputTensor(np.ones(4, np.float32), "w")
        y = builder.aiOnnx.reshape([w, builder.addInitializedInputTensor(np.array(shape), "shape")])
        builder.saveModelProto(f"{shape[0]}.onnx")
        return make((builder.getModelProto(), y), None, constantWeights=False)

    square, flat = session([2, 2]), session([1, 4])
    cli("convert", "2.onnx", "a.h5")
    poprep.load_checkpoint(square, "a.h5")
    with pytest.raises(popart.popart_exception, match="'shape' is a constant in the session"):
        poprep.load_checkpoint(flat, "a.h5")


def test_bad_input_gives_a_message_and_loses_nothing(cli, tmp_path):
    save("a.h5", w1=np.ones(3, np.float32), extra=np.float32(1))
    (tmp_path / "model.onnx").write_bytes(mlp()[0])
    (tmp_path / "junk.npz").write_text("junk")
    (tmp_path / "junk.h5").write_text("junk")
    np.savez("pickled.npz", x=np.array([{}]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words, message in {
        "inspect missing.h5": "No such file",
        "inspect .": "several models: a.h5, junk.h5",
        "inspect junk.h5": "not a poprep checkpoint",
        "diff a.h5 junk.npz": "Cannot read 'junk.npz'",
        "convert pickled.npz b.h5": "Object arrays",
        "convert a.h5 model.onnx": "--force",
        "convert a.h5 b.npz --model model.onnx": "--model is for",
        "convert a.h5 b.onnx --model model.onnx": "float32[5, 7] in the model\n  'extra' is not an initializer",
    }.items():
        status, text = cli(*words.split())
        assert status == 2 and message in text, words
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert cli("convert", "a.h5", "junk.npz", "--force")[0] == 0


def test_safetensors_keep_the_metadata_and_what_each_tensor_was(cli):
    metadata = {"note": "text", "order": np.arange(3), "best": (np.float32(0.5), None)}
    poprep.save_checkpoint(counting(4, groups=2)[0], "a.h5", metadata)
    assert cli("convert", "a.h5", "b.safetensors") == (0, "Wrote b.safetensors\n")
    with safetensors.safe_open("b.safetensors", "np") as file:
        assert (file.metadata()["note"], file.metadata()["format"], file.get_tensor("v")[1, 6]) == ("text", "pt", 13)
    cli("convert", "b.safetensors", "c.h5")
    back = poprep.read_checkpoint("c.h5")
    assert (repr(back.metadata), back.listed["v"].grouping.count) == (repr(metadata), 2)


def test_convert_chooses_renames_and_casts(cli):
    ones = np.ones(2, np.float32)
    tensors = {"net.a.w": ones, "net.b.w": 2 * ones, "head": 1e5 * ones, "ids": np.arange(2)}
    np.savez("a.npz", **tensors, **{"Accl1___net.a.w": ones, "Step___net.a.w": np.float32(4097), "Accl1___head": ones})

    def converted(*flags):
        assert cli("convert", "a.npz", "b.h5", "--force", *flags)[0] == 0
        return {name: x.dtype.name for name, x in poprep.read_checkpoint("b.h5").items()}

    assert list(converted("--only", "weights")) == list(tensors)
    assert list(converted("--only", "head", "--only", "i*")) == ["head", "ids", "Accl1___head"]
    assert converted("--rename", "net.b.w=last", "--rename", "net.*.*=*/*", "--rename", "head=", "--cast=float16") == {
        "a/w": "float16",
        "last": "float16",
        "ids": "int64",
        "Accl1___a/w": "float16",
        "Step___a/w": "float32",
    }
    for flags, message in {
        "c.h5 --cast float16": "Cannot cast 'head'",
        "c.h5 --only weight": "leave none of the 7 tensors",
        "c.h5 --only head --only tail*": "'tail*', which matches no tensor",
        "c.h5 --rename tail=x": "is called 'tail'",
        "c.h5 --rename head": "takes OLD=NEW",
        "c.h5 --rename head=ids": "several tensors",
        "c.bin": "does not write",
        "c.GGUF": "does not write",
    }.items():
        status, text = cli("convert", "a.npz", *flags.split())
        assert status == 2 and message in text, flags
    assert sorted(os.listdir()) == ["a.npz", "b.h5"]


def test_inspect_lists_a_folder_and_gives_ranges(cli):
    manager = poprep.CheckpointManager("run")
    write_checkpoint(manager.path(1), {"w": np.ones(2)}, {"loss": 2})
    write_checkpoint(manager.path(2), {"w": np.float16([-2, np.nan, np.inf, -np.inf, 3]), "none": np.ones(0)})
    manager.path(3).touch()
    summary = json.loads(cli("inspect", "run", "--stats", "--json")[1])
    rows = [(x["step"], x["state"], x["metadata"]) for x in summary["steps"]]
    assert rows == [(1, "finite", {"loss": 2}), (2, "not finite", None), (3, "damaged", None)]
    stats = [[row[key] for key in ("min", "max", "nan", "inf")] for row in summary["tensors"].values()]
    assert stats == [[-2, 3, 1, 2], [None, None, 0, 0]]
    assert cli("inspect", "run", "--stats")[1].splitlines()[-2].split()[-4:] == ["-2", "3", "1", "2"]


def test_a_terminal_shows_progress(cli, monkeypatch):
    np.savez("a.npz", w=np.ones(1000))
    monkeypatch.setattr("poprep.cli._text.PROGRESS_DELAY", 0)
    assert "%" not in cli("convert", "a.npz", "b.h5")[1]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for words in ("convert a.npz c.h5", "verify b.h5", "diff b.h5 c.h5", "inspect --stats b.h5"):
        assert "0%|" in cli(*words.split())[1]


@pytest.mark.parametrize(("output", "cause"), [("a.h5", "another format (checkpoint)"), (".", "is a folder")])
def test_trace_refuses_its_output_before_the_program_runs(cli, output, cause):
    save("a.h5", w=np.ones(2, np.float32))
    status, text = cli("trace", "-o", output, "--", "touch", "ran")
    assert (status, cause in text, os.listdir()) == (2, True, ["a.h5"])


def test_diff_and_inspect_take_dates_and_long_floats(cli):
    tensors = {"dates": np.array(["NaT", "2020"], "M8[D]"), "spans": np.array([1, "NaT"], "m8[s]")}
    write_checkpoint("a.h5", tensors | {"long": np.longdouble([1.5, 2])})
    assert cli("diff", "a.h5", "a.h5") == (0, "All 3 tensors match\n")
    write_checkpoint("b.h5", {name: x[::-1] for name, x in tensors.items()})
    assert cli("diff", "a.h5", "b.h5")[1].count("the values differ") == 2
    row = json.loads(cli("inspect", "--stats", "--json", "a.h5")[1])["tensors"]["long"]
    assert (float(row["min"]), float(row["max"])) == (1.5, 2)
