"""Engines in processes of their own, timed in turns so that the machine's drift touches all of them alike."""

from __future__ import annotations

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from benchmarks.sizes import sized
from benchmarks.workloads import WORKLOADS

_ROUND_SECONDS = sized(0.5, 0)


@dataclass
class Contender:
    """One engine on one workload. `sizes` replaces fields of the workload, and `options` go to the engine."""

    engine: str
    workload: str
    options: dict = field(default_factory=dict)
    sizes: dict = field(default_factory=dict)
    ranks: int = 1
    threads: int | None = None


@dataclass
class Result:
    seconds: float
    """The median step."""
    megabytes: float
    """Peak resident memory, imports included; for several processes, the sum of their private shares at the end."""
    losses: list[float]
    """Of the first three steps."""


def measure(contenders: dict[str, Contender], rounds: int) -> dict[str, Result]:
    processes, losses, times = {}, {}, {name: [] for name in contenders}
    try:
        for name, contender in contenders.items():
            processes[name] = _start(contender)
            losses[name] = _ask(processes[name], "losses")
        for _ in range(sized(rounds, 1)):
            for name, process in processes.items():
                times[name] += _ask(process, "time")
                time.sleep(0.2)  # Thread pools spin for a while after their last task.
        return {n: Result(statistics.median(times[n]), _ask(p, "memory"), losses[n]) for n, p in processes.items()}
    finally:
        for process in processes.values():
            process.communicate("exit\n")


def launcher(ranks: int) -> list[str]:
    return [os.path.join(sysconfig.get_path("scripts"), "mpiexec"), "-n", str(ranks)] if ranks > 1 else []


def _start(contender: Contender) -> subprocess.Popen:
    command = [*launcher(contender.ranks), sys.executable, "-m", "benchmarks.worker", json.dumps(vars(contender))]
    env = os.environ | ({"POPREP_THREADS": str(contender.threads)} if contender.threads else {})
    root = Path(__file__).parent.parent
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, cwd=root)


def _ask(process: subprocess.Popen, request: str):
    print(request, file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        raise SystemExit(f"The worker {process.args[-1]} failed; its error is above.")
    return json.loads(answer)


def _from_first_rank(contender: Contender, read):
    if contender.ranks == 1:
        return read()
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    value = read() if world.rank == 0 else None
    arrived = world.Ibarrier()
    while not arrived.Test():  # A blocking call would spin through the other engines' turns.
        time.sleep(0.002)
    return world.bcast(value)


def _serve(contender: Contender) -> None:
    workload = replace(WORKLOADS[contender.workload], **contender.sizes)
    step = importlib.import_module(f"benchmarks.engines.with_{contender.engine}").prepare(workload, **contender.options)

    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    def one_round() -> list[float]:
        first = timed()
        return [first, *(timed() for _ in range(_from_first_rank(contender, lambda: int(_ROUND_SECONDS / first))))]

    def megabytes() -> float:
        if children := psutil.Process().children():
            return sum(process.memory_full_info().pss for process in (psutil.Process(), *children)) / 1e6
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    answers = {"losses": lambda: [step() for _ in range(3)], "time": one_round, "memory": megabytes}
    while (request := _from_first_rank(contender, input)) != "exit":
        answer = json.dumps(answers[request]())
        _from_first_rank(contender, lambda answer=answer: print(answer, flush=True))


if __name__ == "__main__":
    _serve(Contender(**json.loads(sys.argv[1])))
