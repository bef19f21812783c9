"""Finding a process's place in its job: Slurm's variables, and the children of a rank."""

import json
import os
import socket
import sys
from unittest.mock import patch

import pytest

from poprep_collectives.errors import CollectiveError
from poprep_collectives.launcher import Launch, current_launch, owning_launch
from tests.jobs import launcher_words, on_both_libraries, run

STEP = {"SLURM_PROCID": "6", "SLURM_STEP_NUM_TASKS": "9", "SLURM_LOCALID": "0"}
PMI = {"PMI_RANK": "6", "PMI_SIZE": "9"}


@pytest.fixture
def read():
    """Return the launch that a new process would find with these variables."""
    with patch.dict(os.environ, clear=True):
        yield lambda variables: os.environ.update(variables) or current_launch.__wrapped__()


@pytest.mark.parametrize(
    ("variables", "local_size"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),3", "SLURM_NODEID": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),3", "SLURM_NODEID": "3"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "5,1,3", "SLURM_NODEID": "2", "SLURM_NTASKS_PER_NODE": "8"}, 3),
        ({"SLURM_TASKS_PER_NODE": "3(x3)", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_NTASKS_PER_NODE": "3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_NTASKS_PER_NODE": "64"}, 9),
        ({}, 1),
    ],
)
@pytest.mark.parametrize("pmi", [{}, PMI], ids=["pmix", "pmi2"])
def test_srun_gives_the_tasks_on_this_node(read, pmi, variables, local_size):
    assert read(STEP | pmi | variables) == Launch("Slurm", 6, 9, 0, local_size)


def test_hydra_inside_an_allocation_ignores_the_step_of_its_proxies(read):
    hydra = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    assert read(STEP | hydra) == Launch("Hydra", 3, 4, 1, 2)


def test_a_batch_script_runs_alone(read):
    assert read({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "4(x2)"}) == Launch()


def test_srun_without_pmi_names_the_option():
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job = run([sys.executable, "-c", "from poprep_collectives.job import connect; connect()"], step)
    assert job.returncode != 0
    assert "Slurm started 2 tasks" in job.stderr and "srun --mpi=pmi2" in job.stderr


def test_ranks_that_are_not_told_their_number_do_not_each_run_alone(read):
    with pytest.raises(CollectiveError, match="-pmi-port"):
        read({"PMI_PORT": "localhost:1", "PMI_ID": "1"})


@pytest.mark.parametrize("reuse", [lambda: open(os.devnull), socket.socket], ids=["file", "socket"])  # noqa: SIM115
def test_a_file_that_reuses_the_sockets_number_is_left_alone(read, capsys, monkeypatch, reuse):
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    with reuse() as file:
        assert read(PMI | {"PMI_FD": str(file.fileno())}) == Launch()
    assert not [name for name in os.environ if name.startswith("PMI_")]
    assert "this child of rank 6 runs alone" in capsys.readouterr().err


def test_a_job_that_a_rank_starts_has_ranks_of_its_own(read):
    with socket.socket() as outer, socket.socket() as inner, patch("os.getpid") as getpid:
        for getpid.return_value, link, rank in [(1, outer, 6), (1, outer, 6), (2, outer, 0), (3, inner, 6)]:
            link.set_inheritable(True)
            assert read(PMI | {"PMI_FD": str(link.fileno())}).rank == rank


def test_a_process_with_no_launcher_descends_from_no_rank():
    with patch.dict(os.environ, clear=True):
        assert owning_launch() == Launch()


CHILDREN = """
import json, os, subprocess, sys
import poprep
from poprep_collectives.job import connect
from poprep_collectives.errors import CollectiveError
from poprep_collectives.launcher import owning_launch

def describe(kind):
    size = connect().size
    from mpi4py import MPI
    os.write(1, (json.dumps([kind, owning_launch().rank, size, MPI.COMM_WORLD.size]) + "\\n").encode())

if sys.argv[1:]:
    describe(sys.argv[1])
    sys.exit()
if owning_launch().rank:
    subprocess.run([sys.executable, __file__, "socket closed"], check=True)
    subprocess.run([sys.executable, __file__, "socket open"], check=True, close_fds=False)
    if not (child := os.fork()):
        describe("forked")
        sys.exit()
    os.waitpid(child, 0)
describe("rank")
"""


@on_both_libraries
def test_children_that_start_before_mpi_run_alone(library, tmp_path):
    (tmp_path / "job.py").write_text(CHILDREN)
    job = run([*launcher_words("mpirun", env=library), sys.executable, tmp_path / "job.py"], library)
    children = [[kind, 1, 1, 1] for kind in ("forked", "socket closed", "socket open")]
    expected = sorted([*children, ["rank", 0, 2, 2], ["rank", 1, 2, 2]])
    assert sorted(map(json.loads, job.stdout.splitlines())) == expected, job.stderr
    assert job.returncode == 0


@pytest.mark.parametrize(("imports", "status"), [("", 0), ("from mpi4py import MPI", 1)])
def test_a_rank_may_work_alone_after_the_others_have_finished(imports, status):
    program = f"""{imports}
import time
from poprep_collectives import job
job.TIMEOUT_SECONDS = 0.2
time.sleep(job.connect().rank)"""
    assert run([*launcher_words("poprun"), sys.executable, "-c", program]).returncode == status
