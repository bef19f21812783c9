"""poprep's all-reduce of 64 MB over 2 ranks, against MPI's own."""

import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.targets import report
from benchmarks.worker import launcher
from collectives import Grouping, Layout, Operator, distributed
from collectives.job import connect
from collectives.reduction import Reduction


def on_each_rank():
    from mpi4py import MPI

    transport, world = connect(), MPI.COMM_WORLD
    x = np.random.default_rng(world.rank).random((1, 16_000_000), np.float32)
    own, layout = np.array([world.rank]), Layout(world.size, world.size, world.rank)

    def ours():
        reduction = Reduction(Grouping.strided(world.size), Operator.ADD, x.dtype)
        reduction.add(own, x, np.zeros(1, int))
        return distributed.run_together([distributed.all_reduce(reduction, own, x.size, layout)], transport, "sum")[0]

    def theirs():
        result = np.empty_like(x)
        world.Allreduce(x, result)
        return result

    def timed(function):
        world.Barrier()
        start = time.perf_counter()
        function()
        return world.allreduce(time.perf_counter() - start, MPI.MAX)

    np.testing.assert_array_equal(ours(), theirs())
    own_time, mpi_time = map(statistics.median, zip(*((timed(ours), timed(theirs)) for _ in range(15))))
    if world.rank == 0:
        report(f"poprep ({own_time * 1e3:.0f} ms) against MPI_Allreduce", own_time / mpi_time, at_most=1.5)


def main():
    subprocess.run([*launcher(2), sys.executable, "-m", "benchmarks.all_reduce"], check=True)


if __name__ == "__main__":
    on_each_rank()
