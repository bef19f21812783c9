"""Extras on one and on several instances, without PyTorch."""

import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import popart
import poprep
from poprep.testing import replica_values, run_on_ranks
from tests.poprep.checkpoints.sessions import counting, make, ready


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_the_host_s_generators_go_on_and_a_counter_stays_one(tmp_path):
    def draw():
        return random.gauss(0, 1), np.random.randn()

    session, extras = ready(make()), {"random": poprep.host_random_state}
    draw()  # Each generator now holds back the second of a pair of normal numbers.
    poprep.save_checkpoint(session, tmp_path / "a.h5", {"milestones": Counter([5])}, extras=extras)
    expected = [draw(), draw()]
    metadata = poprep.load_checkpoint(session, tmp_path / "a.h5", extras=extras)
    assert [draw(), draw()] == expected
    assert repr(metadata) == "{'milestones': Counter({5: 1})}"


def save_and_load(folder):
    """Only the first instance sees the file."""
    session, rank = ready(make(replicas=4)), poprep.rank()
    os.makedirs(folder / str(rank)), os.chdir(folder / str(rank))
    random.seed(rank), np.random.seed(7)
    extras = {"own": Box(np.array([rank])), "shared": Box("text"), "random": poprep.host_random_state}
    poprep.CheckpointManager("run").save(session, 1, extras=extras)
    random.seed(9)
    poprep.load_checkpoint(session, "run", extras=(extras := extras | {"own": Box(), "shared": Box()}))
    return extras["own"].state.tolist(), extras["shared"].state, random.random()


def load_on_others(path):
    session, shared = ready(make(replicas=4)), Box()
    with pytest.raises(popart.popart_exception, match="each of 2 instances has its own state of 'own'"):
        poprep.load_checkpoint(session, path, extras={"own": Box()})
    random.seed(10 + poprep.rank())
    poprep.load_checkpoint(session, path, extras={"shared": shared, "random": poprep.host_random_state})
    return shared.state, random.random(), np.random.rand()


def test_instances_that_differ_each_get_their_own(tmp_path):
    def first(seed):
        return random.Random(seed).random()

    results = run_on_ranks(save_and_load, 2, tmp_path, launcher="poprun", replicas=4)
    assert results == [([0], "text", first(0)), ([1], "text", first(1))]
    results = run_on_ranks(load_on_others, 4, tmp_path / "0/run", launcher="poprun", replicas=4)
    assert results == [("text", first(seed), np.random.RandomState(7).rand()) for seed in (0, 1, 12, 13)]


def test_a_pytorch_run_s_checkpoint_is_listed_and_copied_without_importing_torch(tmp_path):
    code = f"""
import sys
from poprep.cli import main
assert main(["convert", {str(Path(__file__).parent / "files/checkpoint-v2-extras.h5")!r}, "a.safetensors"]) == 0
assert main(["inspect", "a.safetensors"]) == 0 and "torch" not in sys.modules
"""
    text = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert '"scheduler"' in text and '[["embedding.weight", "head.weight"]]' in text


def loaded_from_an_open_file(path):
    (saved, _), (session, _), box = counting(4, drift=True), counting(4), Box()
    with saved:
        saved.run()
    poprep.save_checkpoint(saved, path, {"step": 1}, extras={"box": Box("kept")})
    with poprep.read_checkpoint(path) as file, session:
        metadata = poprep.load_checkpoint(session, file, extras={"box": box})
        return replica_values(session, "v")[:, 0].tolist(), metadata, box.state, file["v"][1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_open_checkpoint_loads_as_its_path_does_and_stays_open(tmp_path, ranks):
    found = run_on_ranks(loaded_from_an_open_file, ranks, tmp_path / "state.h5")
    assert found == [([0, 1, 2, 3], {"step": 1}, "kept", 1)] * ranks
