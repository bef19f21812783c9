"""Time from an empty program to the end of its first step, as the number of ops grows."""

import gc
import statistics
import time

from benchmarks.engines import with_popart, with_popxl
from benchmarks.targets import report
from benchmarks.workloads import mlp


def seconds(engine, layers):
    gc.collect()
    start = time.perf_counter()
    engine.prepare(mlp("deep", (16,) * (layers + 1), replicas=4, micro_batch=2))()
    return time.perf_counter() - start


def main():
    for name, engine in (("popart", with_popart), ("popxl", with_popxl)):
        seconds(engine, 10)  # Imports and caches.
        # Ten short runs take as long as the long one, so the machine's drift touches both alike.
        rounds = [(statistics.mean(seconds(engine, 100) for _ in range(10)), seconds(engine, 1000)) for _ in range(3)]
        short, long = map(statistics.median, zip(*rounds))
        report(f"{name}: 1,000 layers ({long:.2f} s) against 100", long / short, at_most=12)
