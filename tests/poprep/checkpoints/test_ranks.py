"""Checkpoints and the cache in real MPI jobs."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import popart
import poprep
from poprep.testing import run_on_ranks
from tests.poprep.checkpoints.sessions import as_bytes, counting, damage, make, mlp, ready, steps


def train(folder, first, count):
    session = ready(make(mlp(seed=first, batch_norm=True), replicas=4, shard=True), seed=first)
    manager = poprep.CheckpointManager(folder, keep=None)
    assert manager.restore(session) == ((first, {"rank": 0}) if first else None)
    steps(session, first, count)
    return manager.save(session, first + count, {"rank": poprep.rank()}).exists()


def contents(path):
    with poprep.read_checkpoint(path) as file:
        return as_bytes({**file, **{f"all of {name}": file.per_replica(name) for name in ("mean", "var")}})


@pytest.mark.parametrize(("launcher", "before", "after"), [("mpirun", 2, 4), ("poprun", 1, 2)])
def test_ten_steps_and_ten_more_on_other_ranks_equal_twenty(tmp_path, launcher, before, after):
    train(tmp_path / "whole", 0, 20)
    for ranks, first in ((before, 0), (after, 10)):
        how = {"launcher": launcher, "replicas": 4 if launcher == "poprun" else None}
        assert run_on_ranks(train, ranks, tmp_path / "parts", first, 10, **how) == [True] * ranks
    whole, parts = (tmp_path / name / "step-000000020.h5" for name in ("whole", "parts"))
    assert contents(parts) == contents(whole)


def failures(folder):
    def message(call, *arguments):
        with pytest.raises(popart.popart_exception) as error:
            call(*arguments)
        return str(error.value)

    path, rank, messages = folder / "state.h5", poprep.rank(), {}
    session = ready(make(replicas=2, shard=True))
    poprep.save_checkpoint(session, path, "first")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 4, limits[1]))
    messages["full"] = message(poprep.save_checkpoint, session, path, "second")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    messages["metadata"] = message(poprep.save_checkpoint, session, path, {1} if rank else None)
    messages["names"] = message(poprep.save_checkpoint, session, folder / f"{rank}.h5")
    messages["missing"] = message(poprep.load_checkpoint, session, folder / "none.h5" if rank else path)
    messages["kept"] = poprep.load_checkpoint(session, path)
    steps(session, 0, 1)

    spread, v = counting(4, "sharded", drift=True, shard_over=2)
    manager = poprep.CheckpointManager(folder / "popxl")
    with spread:
        for step in (1, 2):
            spread.run()
            manager.save(spread, step)
    if rank == 0:
        damage(manager.path(2), "replicas/v")
    with pytest.warns(UserWarning, match="Restored step 1"):
        manager.restore(spread)
    with spread:
        spread.run()
        messages["shards"] = spread._core.replica_values(v.id)[:, 0].tolist()
    return messages


def test_a_failure_reaches_every_rank_and_the_job_goes_on(tmp_path):
    for messages in run_on_ranks(failures, 2, tmp_path):
        assert "state.h5 and write it: File too large" in messages["full"]
        assert "type set" in messages["metadata"]
        assert "the file differs between ranks" in messages["names"]
        assert "none.h5': No such file" in messages["missing"]
        assert (messages["kept"], messages["shards"]) == ("first", [0, 6, 4, 10])
    assert sorted(os.listdir(tmp_path)) == ["popxl", "state.h5"]


def cached(folder):
    """With one replica the sessions are each rank's own, so they race. With two they are spread."""
    results = []
    for replicas, cache in [(1, "own"), (2, "spread"), (2, "spread"), (2, "empty" if poprep.rank() else "spread")]:
        session = ready(make(replicas=replicas, enableEngineCaching=True, cachePath=folder / cache))
        results.append((poprep.executable_info(session), steps(session, 0, 2)))
    alone = ready(make())
    for step in range(10):
        poprep.CheckpointManager(folder / "alone", keep=None).save(alone, 0, step)
    return results


def test_ranks_may_race_on_a_cold_cache_or_disagree_about_it(tmp_path):
    expected = steps(ready(make(replicas=2)), 0, 2)
    for rank, (own, cold, warm, mixed) in enumerate(run_on_ranks(cached, 2, tmp_path)):
        assert (cold[0].hit, warm[0].hit, mixed[0].hit) == (False, True, rank == 0)
        assert cold[1] == warm[1] == mixed[1] == expected
        assert os.listdir(tmp_path / "own") == [f"{own[0].hash}.popef"]
    for replicas, cache in ((1, "own"), (2, "spread")):
        assert poprep.executable_info(make(replicas=replicas, enableEngineCaching=True, cachePath=tmp_path / cache)).hit
    assert os.listdir(tmp_path / "alone") == ["step-000000000.h5"]


@pytest.mark.slow
def test_the_example_survives_its_kill():
    example = Path(__file__).parents[3] / "examples" / "restore.py"
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert [line for line in lines if line.startswith(("killed", "resumed"))] == [
        "killed at step 25",
        "resumed from step 20 on 4 replicas",
        "resumed from step 40 on 8 replicas",
    ]
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert len(losses) == 6 and losses[-1] < losses[0] / 2
