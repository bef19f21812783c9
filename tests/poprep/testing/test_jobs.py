import os
import time
from dataclasses import dataclass

import psutil
import pytest

import poprep
from poprep.testing import JobError, RankTraceback, run_on_ranks
from poprep_collectives import CollectiveError


@dataclass
class Place:
    rank: int
    text: str


def place(text):
    return Place(poprep.rank(), text)


def test_a_closure_over_a_test_modules_names_runs_on_real_ranks(capsys):
    greeting = "hello"

    def on_rank(factor):
        from mpi4py import MPI

        print(f"printed by {poprep.rank()}")
        return place(greeting + os.environ["SUFFIX"]), MPI.COMM_WORLD.allreduce(factor * poprep.rank())

    assert run_on_ranks(on_rank, 3, 10, env={"SUFFIX": 7}) == [(Place(rank, "hello7"), 30) for rank in range(3)]
    assert "printed by 2" in capsys.readouterr().out


@pytest.mark.parametrize("launcher", ["mpirun", "poprun"])
def test_replicas_makes_the_ranks_instances(launcher):
    def on_rank():
        import popdist

        return popdist.getNumTotalReplicas(), popdist.getReplicaIndexOffset()

    assert run_on_ranks(on_rank, 2, launcher=launcher, replicas=6) == [(6, 0), (6, 3)]


def test_a_failure_comes_back_as_that_ranks_exception():
    def on_rank():
        assert poprep.rank() != 1, "the wrong rank"
        time.sleep(600)

    with pytest.raises(AssertionError, match="the wrong rank") as caught:
        run_on_ranks(on_rank, 2)
    cause = caught.value.__cause__
    assert isinstance(cause, RankTraceback) and cause.rank == 1
    assert "test_jobs.py" in str(cause) and "in on_rank" in str(cause)


def test_an_exception_that_cannot_be_rebuilt_still_shows_its_traceback():
    class Awkward(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def on_rank():
        raise Awkward(1, 2)

    with pytest.raises(JobError, match="Rank 0 raised an exception that cannot be pickled") as caught:
        run_on_ranks(on_rank, 1)
    assert "Awkward: 1 and 2" in str(caught.value.__cause__)


def test_a_timeout_ends_the_job(tmp_path):
    def on_rank():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    with pytest.raises(JobError, match="ended after 2 s, with no result from rank 0, 1") as caught:
        run_on_ranks(on_rank, 2, timeout=2)
    assert caught.value.status is None
    pids = {int(path.name) for path in tmp_path.iterdir()}
    assert not [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]


@pytest.mark.parametrize(
    ("ranks", "options", "error", "message"),
    [
        (0, {}, ValueError, "at least 1"),
        (2, {"launcher": "srun"}, ValueError, "'mpirun' or 'poprun'"),
        (2, {"kill_rank": 2}, ValueError, "ranks are 0 to 1"),
        (2, {"replicas": 3}, CollectiveError, "3 replicas evenly over 2"),
    ],
)
def test_bad_arguments_are_refused(ranks, options, error, message):
    with pytest.raises(error, match=message):
        run_on_ranks(poprep.rank, ranks, **options)
