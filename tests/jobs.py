"""Starting launchers as a user's shell does, and checking that their jobs leave nothing behind."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from poprep_launch.mpiexec import find_mpiexec, outside_any_job

POPRUN = [sys.executable, "-m", "poprep_launch"]
OPEN_MPI = {
    "POPREP_MPIEXEC": shutil.which("mpiexec.openmpi") or "",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI["POPREP_MPIEXEC"], reason="Open MPI is not installed")
on_both_libraries = pytest.mark.parametrize(
    "library", [pytest.param({}, id="mpich"), pytest.param(OPEN_MPI, id="openmpi", marks=needs_open_mpi)]
)


def launcher_words(launcher, ranks=2, replicas=4, env=None):
    if launcher == "poprun":
        return [*POPRUN, f"--num-instances={ranks}", f"--num-replicas={replicas}"]
    return find_mpiexec(os.environ | (env or {})).command(ranks)


@contextmanager
def started(command, env=None, **options):
    """Yield the process. Afterwards all that it started must end without our help."""
    mark = f"TEST_JOB_{uuid.uuid4().hex}"
    environment = outside_any_job(os.environ) | (env or {}) | {mark: "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def survivors():
        return [process for process in psutil.process_iter(["environ"]) if mark in (process.info["environ"] or ())]

    with subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes, **options) as process:
        try:
            yield process
            deadline = time.monotonic() + 20
            while survivors() and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not survivors()
        finally:
            for survivor in survivors():
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


def run(command, env=None, input=None, **options):
    with started(command, env, **options) as process:
        stdout, stderr = process.communicate(input, timeout=100)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
