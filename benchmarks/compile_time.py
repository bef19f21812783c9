"""Time from an empty program to the end of its first step, as the number of ops grows."""

import gc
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
        short, long = map(min, zip(*((seconds(engine, 100), seconds(engine, 1000)) for _ in range(3))))
        report(f"{name}: 1,000 layers ({long:.2f} s) against 100", long / short, at_most=12)
