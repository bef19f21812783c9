"""The manual's recipes on a real Slurm, and jobs that are started inside one of its steps."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import poprep
from poprep_launch.mpiexec import find_mpiexec, outside_any_job, slurm_variables
from tests.launch.slurm import cluster, wait_until
from tests.sources import ROOT

RECIPES = (ROOT / "docs/cluster.md").read_text(encoding="utf-8").partition("### Time limits and requeueing")[2]
PROGRAM = """
import os, pathlib, subprocess, time
import numpy as np, popdist, poprep, popxl

ir, steps = popxl.Ir("popdist" if popdist.isPopdistEnvSet() else 4), 1000
with ir.main_graph:
    total = popxl.variable(np.float32(0), name="total")
    total += popxl.ops.collectives.replicated_all_reduce(popxl.constant(np.float32(1)))

def train(step):
    session.run()
    if "SLURM_RESTART_COUNT" not in os.environ:
        pathlib.Path("started").touch()
        time.sleep(0.1)

with popxl.Session(ir, "ipu_hw") as session:
"""
NESTED = """
from poprep.testing import run_on_ranks

def size():
    from mpi4py import MPI
    return MPI.COMM_WORLD.size

print(run_on_ranks(size, 2, timeout=40) + run_on_ranks(size, 2, timeout=40, launcher="poprun"))
"""


@pytest.fixture(scope="module")
def slurm():
    """Return a function that runs one of Slurm's commands, and returns its output."""
    if find_mpiexec().is_open_mpi:
        pytest.skip("The recipes are for MPICH")
    with cluster() as environment:
        environment = outside_any_job(environment) | {"PATH": f"{Path(sys.executable).parent}:{environment['PATH']}"}
        yield lambda *words, **options: subprocess.check_output(words, env=environment, text=True, **options).strip()


@pytest.mark.slow
def test_jobs_start_inside_a_step_that_holds_all_cpus(slurm):
    assert slurm("srun", "--ntasks=1", "--cpus-per-task=4", "python", "-c", NESTED) == "[2, 2, 2, 2]"
    # With more nodes in the allocation, poprun starts a step of its own.
    poprun = ["env", "SLURM_JOB_NUM_NODES=2", "poprun", "--tag-output=no", "printenv", "SLURM_STEP_ID"]
    assert slurm("srun", "--ntasks=1", "--cpus-per-task=4", *poprun, timeout=40) == "1"


@pytest.mark.slow
def test_the_recipes_save_before_the_time_limit_and_go_on_after_requeueing(slurm, tmp_path):
    (loop,) = re.findall(r"```py\n(.*?)```", RECIPES, re.DOTALL)
    jobs = {}
    for launcher, script in zip(["srun", "poprun"], re.findall(r"```sh\n(.*?)```", RECIPES, re.DOTALL), strict=True):
        (folder := tmp_path / launcher).mkdir()
        (folder / "train.py").write_text(PROGRAM + textwrap.indent(loop, "    "))
        jobs[slurm("sbatch", "--parsable", input=script, cwd=folder)] = folder
    wait_until(lambda: all((folder / "started").exists() for folder in jobs.values()))
    for job in jobs:
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm looks at limits every 30 seconds.
    for job in jobs:
        wait_until(lambda job=job: slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") in ("PENDING", "FAILED"))
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_until(lambda: not slurm("squeue", "--noheader"))
    for folder in jobs.values():
        first, last = sorted((folder / "run").glob("*.h5"))
        assert 0 < poprep.read_checkpoint(first)["total"] < poprep.read_checkpoint(last)["total"] == 4 * 1000


def test_only_a_step_makes_the_launcher_overlap():
    job = {"SLURM_JOB_ID": "7"}
    assert slurm_variables({}, stays_here=True) == slurm_variables(job, stays_here=False) == {}
    assert slurm_variables(job | {"SLURM_STEP_ID": "0"}, stays_here=False) == {"SLURM_OVERLAP": "1"}
