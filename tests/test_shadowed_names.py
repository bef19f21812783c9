"""A user's own `launch` and `collectives` modules never disturb poprep."""

import os
import subprocess
import sys

import pytest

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
