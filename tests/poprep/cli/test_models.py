"""Folders as sources, `poprep average`, and `poprep diff` between a model's forms."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import popart
import poprep
from poprep.cli import main
from tests.poprep.checkpoints.sessions import cut, damage, grouped, holding


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


def write_run(*values):
    manager = poprep.CheckpointManager("run")
    for step, value in enumerate(values, 1):
        tensors = {"w": np.float16([value]), "count": np.array(step), "Accl1___w": np.float16([0])}
        poprep.write_checkpoint(manager.path(step), tensors)
    return manager


def test_a_manager_s_folder_stands_for_its_latest_sound_and_finite_step():
    damage(write_run(1, 2, np.nan, 4).path(4), "variables/w")
    session, variables = holding({"v": np.float16([0])})
    with pytest.warns(UserWarning, match="Took step 2"):
        poprep.load_checkpoint(session, "run", rename={"w*": "v*", "c*": None}, only="weights")
    assert session.get_tensor_data(variables["v"]) == 2


def test_a_folder_stands_for_its_one_model():
    def read(*names):
        for name in names:
            safetensors.numpy.save_file({name: np.ones(1)}, name)
        return list(poprep.read_checkpoint("."))

    Path("flax_model.msgpack").write_bytes(b"\x81\xa1a\x01")
    with pytest.raises(popart.popart_exception, match=r"no checkpoint or model .* include flax_model.msgpack"):
        read()
    with pytest.raises(popart.popart_exception, match="is a Flax file"):
        poprep.read_checkpoint("flax_model.msgpack")
    shard, index = "model.fp16-00001-of-00001.safetensors", "model.safetensors.index.fp16.json"
    Path(index).write_text(json.dumps({"weight_map": {shard: shard}}))
    assert read(shard) == [shard]
    with pytest.raises(popart.popart_exception, match=f"several models: {index}, other.safetensors"):
        read("other.safetensors")
    assert read("model.safetensors") == ["model.safetensors"]


def test_average_takes_the_weights_of_finite_steps(cli):
    write_run(30000, 60000, np.inf, 60000)
    status, text = cli("average run all.h5")
    assert status == 0 and "Left out the steps [3]" in text
    averaged = dict(poprep.read_checkpoint("all.h5"))
    assert repr(averaged) == repr({"w": np.float16([50000]), "count": np.array(4)})
    np.savez("zero.npz", w=np.float32([0]), count=9)
    assert cli("average run zero.npz last.npz --last 2")[0] == 0
    assert repr(dict(np.load("last.npz"))) == repr({"w": np.float32([40000]), "count": np.array(9)})
    np.savez("other.npz", w=np.zeros(2), count=9)
    for line, message in {"run other.npz new.h5": "'w' is missing from one", "run zero.npz": "--force"}.items():
        status, text = cli(f"average {line}")
        assert status == 2 and message in text


def test_diff_compares_across_dtypes_and_names(cli):
    poprep.write_checkpoint("a.h5", {"net.w": np.float32([1, 1 + 2**-10]), "net.n": np.int32(3), "head": np.ones(1)})
    poprep.write_checkpoint("b.h5", {"w": np.ones(2, ml_dtypes.bfloat16), "n": np.int64(3)})
    assert cli("diff a.h5 b.h5 --rename net.*=* --rename head=") == (
        1,
        "w: 1 of 2 elements differ, by up to 0.000976562 (float32 against bfloat16)\n1 of 2 tensors differ\n",
    )
    assert cli("diff a.h5 b.h5 --rename net.*=* --only w --atol 0.001") == (0, "All 1 tensors match\n")


def test_diff_joins_replica_groups(cli):
    whole = np.arange(16, dtype=np.float32).reshape(2, 8)
    np.savez("1.npz", v=whole)
    for groups in (2, 4):
        poprep.save_checkpoint(grouped(cut(whole, groups, 1), groups)[0], f"{groups}.h5")
    poprep.save_checkpoint(grouped(np.stack([whole, whole]), 2)[0], "copies.h5")
    statuses = {
        "2.h5 4.h5": 1,
        "2.h5 4.h5 --regroup v=1": 0,
        "1.npz 4.h5 --regroup *=-1": 0,
        "2.h5 4.h5 --regroup v=0": 1,
        "2.h5 4.h5 --regroup v=2": 1,
        "2.h5 4.h5 --regroup w=1": 2,
        "copies.h5 1.npz --regroup v=": 0,
    }
    assert {line: cli(f"diff {line}")[0] for line in statuses} == statuses
