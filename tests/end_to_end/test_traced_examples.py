"""A trace of a sound program has no findings."""

import sys

import pytest

import poprep
from tests import jobs
from tests.sources import ROOT


@pytest.mark.parametrize(
    "command", ["tensor_parallel.py --steps 2", "train_digits.py --epochs 1", "poprun_job.py --steps 2"]
)
@pytest.mark.slow
def test_an_example_gives_no_false_alarm(command, tmp_path):
    script, *words = command.split()
    launcher = jobs.launcher_words("poprun") if script == "poprun_job.py" else []
    program = [*launcher, sys.executable, ROOT / "examples" / script, *words]
    job = jobs.run(
        [sys.executable, "-m", "poprep.cli", "trace", "-o", "a.h5", "--runs", "1-2", "--", *program], cwd=tmp_path
    )
    assert job.returncode == 0, job.stderr
    trace = poprep.load_trace(tmp_path / "a.h5")
    assert (trace.runs, trace.findings()) == ([1, 2], [])
