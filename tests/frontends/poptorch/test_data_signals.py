"""A scheduler's signals reach a loader's workers too, which must outlast them, and still end with the program."""

import os
import signal
import sys

import psutil
import pytest

from tests.jobs import started

PROGRAM = """
import subprocess, sys, time
import poprep, poptorch, torch

class Decoded(list):
    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "600"], start_new_session=True) as decoder:
            decoder.terminate()
        return index

if __name__ == "__main__":
    data, background = range(40), {"mode": poptorch.DataLoaderMode.Async, "num_workers": 1}
    loaders = [
        torch.utils.data.DataLoader(data, num_workers=1, persistent_workers=True),
        poptorch.DataLoader(poptorch.Options(), data, num_workers=1),
        poptorch.DataLoader(poptorch.Options(), data, **background),
        poptorch.DataLoader(poptorch.Options(), data, **background, async_options={"sharing_strategy": "Fork"}),
    ]
    assert list(torch.utils.data.DataLoader(Decoded([0]), num_workers=1)) == [0]
    for step, batches in enumerate(zip(*loaders)):
        if step == 0:
            poprep.preempted()  # Only after the workers have started.
            print("ready", flush=True)
            sys.stdin.readline()
            time.sleep(0.3)
    print(poprep.preempted(), *map(int, batches), flush=True)
    sys.stdin.readline()
"""


def test_workers_outlast_the_signals_and_end_with_their_parent(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    with started([sys.executable, tmp_path / "train.py"], start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        assert len(psutil.Process(job.pid).children(recursive=True)) >= 6
        os.killpg(job.pid, signal.SIGUSR1)
        os.killpg(job.pid, signal.SIGTERM)
        stdout, stderr = job.communicate("\n\n", timeout=100)
        assert (job.returncode, stdout) == (0, "True 39 39 39 39\n"), stderr


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    with started([sys.executable, tmp_path / "train.py"]) as job:  # It checks that nothing is left.
        assert job.stdout.readline() == "ready\n"
        job.kill()
