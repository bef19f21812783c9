"""Running a function as an MPI job, from an ordinary process."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from poprep.testing.pickling import dumps
from poprep_collectives import Layout, settings
from poprep_launch.mpiexec import find_mpiexec, outside_any_job, slurm_variables
from poprep_launch.processes import running

Result = TypeVar("Result")


class JobError(RuntimeError):
    """A job failed without an exception to raise here: a rank was killed or exited, or time ran out."""

    def __init__(self, problem: str, status: int | None = None, output: str = "") -> None:
        super().__init__(f"{problem}\n{output}".rstrip())
        self.status = status
        """The launcher's exit status, or None if time ran out."""
        self.output = output


class RankTraceback(Exception):
    """The `__cause__` of an exception that a rank raised."""

    def __init__(self, rank: int, report: str) -> None:
        super().__init__(f"on rank {rank}\n{report}")
        self.rank = rank


def run_on_ranks(
    fn: Callable[..., Result],
    ranks: int,
    *args: Any,
    launcher: Literal["mpirun", "poprun"] = "mpirun",
    replicas: int | None = None,
    env: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    kill_rank: int | None = None,
    kill_at_run: int = 1,
) -> list[Result]:
    """Call `fn(*args)` on `ranks` new MPI ranks, and return their results in order of rank.

    The first exception on any rank is raised here, with a `RankTraceback` as its cause. Any other failure is a
    `JobError`. What the ranks printed goes to this process's stdout and stderr.

    Args:
        launcher: under "mpirun" sessions are spread over the ranks; under "poprun" each rank is a PopDist instance.
        replicas: the total that PopDist reports, by default one per instance. Giving it makes the ranks of "mpirun"
            instances too.
        env: environment variables to add on every rank.
        timeout: the seconds after which the job is ended.
        kill_rank: a rank that gets SIGKILL as it starts its `kill_at_run`-th session run, counted from 1.
    """
    __tracebackhide__ = True
    if ranks < 1:
        raise ValueError(f"ranks is {ranks}, but a job has at least 1.")
    if kill_rank is not None and not (0 <= kill_rank < ranks and kill_at_run >= 1):
        raise ValueError(f"Cannot kill rank {kill_rank} at run {kill_at_run}: ranks are 0 to {ranks - 1}, runs from 1.")
    environment = outside_any_job(os.environ) | {name: str(value) for name, value in (env or {}).items()}
    command, variables = _launcher(launcher, ranks, replicas, environment)
    variables |= slurm_variables(environment, stays_here=True)  # Other hosts would not see the folder.
    with tempfile.TemporaryDirectory(prefix="poprep-ranks-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((sys.path, dumps((fn, args)), kill_rank, kill_at_run)))
        command += [sys.executable, "-m", "poprep.testing.rank", name]
        status, output = _run(command, variables | environment, folder, timeout)
        if failures := [pickle.loads(path.read_bytes()) for path in folder.glob("*.failure")]:
            _, rank, report, pickled = min(failures)
            error: BaseException = JobError(f"Rank {rank} raised an exception that cannot be pickled.", status, output)
            with suppress(Exception):
                error = pickle.loads(pickled)
            raise error from RankTraceback(rank, report)
        results = [folder / f"{rank}.result" for rank in range(ranks)]
        silent = [str(rank) for rank, path in enumerate(results) if not path.exists()]
        if status != 0 or silent:
            ending = f"was ended after {timeout:g} s" if status is None else f"ended with status {status}"
            lacking = f", with no result from rank {', '.join(silent)}" if silent else ""
            raise JobError(f"The job {ending}{lacking}.", status, output)
        return [pickle.loads(path.read_bytes()) for path in results]


def _launcher(
    launcher: str, ranks: int, replicas: int | None, environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the words that go before the program, and the environment variables that they need."""
    if replicas is not None:
        Layout(replicas, ranks)  # Refuses an uneven split.
    if launcher == "poprun":
        return [
            sys.executable,
            "-m",
            "poprep_launch",
            f"--num-instances={ranks}",
            f"--num-replicas={replicas or ranks}",
        ], {}
    if launcher != "mpirun":
        raise ValueError(f"launcher is {launcher!r}. Give 'mpirun' or 'poprun'.")
    mpiexec = find_mpiexec(environment)
    instances = {} if replicas is None else {settings.TOTAL_REPLICAS.name: str(replicas)}
    return mpiexec.command(ranks), mpiexec.variables | instances


def _run(command: list[str], environment: Mapping[str, str], folder: Path, timeout: float) -> tuple[int | None, str]:
    """Return the job's status, or None if time ran out, and its output."""
    status = None
    with (
        open(folder / "stdout", "w+", errors="replace") as stdout,
        open(folder / "stderr", "w+", errors="replace") as stderr,
    ):
        with (
            running(command, environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr) as job,
            suppress(subprocess.TimeoutExpired),
        ):
            status = job.wait(timeout)
        output = ""
        for file, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
            file.seek(0)
            stream.write(text := file.read())
            output += text
    return status, output
