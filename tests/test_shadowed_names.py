"""A user's own `launch` and `collectives` modules never disturb poprep, whose packages once had those names."""

import os
import pickle
import subprocess
import sys

import pytest

from poprep_collectives import Grouping, Layout, Operator
from tests.jobs import POPRUN

OWN = "raise SystemExit('poprep imported a module of the user')"


def python(folder, *arguments, env=None):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    (tmp_path / "launch.py").write_text(OWN)
    (tmp_path / "collectives").mkdir()
    (tmp_path / "collectives/__init__.py").write_text(OWN)
    return tmp_path


def test_a_job_runs_beside_them(project):
    (project / "train.py").write_text(
        "import popart, popdist, popxl, poprep.cli\n"
        "from poprep.testing import *\n"
        "popdist.synchronize()\n"
        "print(popdist.getInstanceIndex())\n"
    )
    poprun = [*POPRUN[1:], "--num-instances=2", "--num-replicas=2", "--tag-output=no"]
    output = python(project, *poprun, sys.executable, "train.py", env={"PYTHONPATH": str(project)})
    assert sorted(output.split()) == ["0", "1"]


def test_the_pytest_plugin_leaves_a_project_that_never_uses_poprep_alone(tmp_path):
    for name in ("launch", "collectives"):
        (tmp_path / f"{name}.py").write_text("ANSWER = 42")
    (tmp_path / "test_own.py").write_text(
        "import sys, collectives, launch\n"
        "def test_own():\n"
        "    assert launch.ANSWER == collectives.ANSWER == 42\n"
        "    assert 'poprep.testing.plugin' in sys.modules\n"
        "    assert not {'numpy', 'mpi4py'} & sys.modules.keys()\n"
    )
    only_ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in python(tmp_path, "-m", "pytest", "-p", "poprep.testing.plugin", env=only_ours)


def test_the_earlier_names_give_the_same_modules(tmp_path):
    script = """
import collectives.job, launch.mpiexec, poprep_collectives.job, poprep_launch.mpiexec
from collectives import Grouping, distributed
from collectives.grouping import divisors
from launch.poprun import main
assert collectives.job is poprep_collectives.job and launch.mpiexec is poprep_launch.mpiexec
assert Grouping is poprep_collectives.Grouping and distributed is poprep_collectives.distributed
"""
    python(tmp_path, "-c", script)


def test_python_m_launch_is_still_poprun(tmp_path):
    assert "0-3" in python(tmp_path, "-m", "launch", "--num-replicas=4", "--print-topology")


def test_pickles_with_the_earlier_names_load(tmp_path):
    values = [Grouping.strided(8, 2), Layout(8, 2, 1), Operator.MEAN]
    (tmp_path / "old").write_bytes(pickle.dumps(values, protocol=0).replace(b"poprep_collectives", b"collectives"))
    assert python(tmp_path, "-c", "import pickle; print(pickle.load(open('old', 'rb')))") == f"{values}\n"
