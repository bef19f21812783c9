"""Time from an empty program to the end of its first step, as the number of ops grows."""

import gc
import statistics
import time

from benchmarks.engines import with_popart, with_popxl
from benchmarks.sizes import sized
from benchmarks.targets import report
from benchmarks.workloads import mlp

ROUNDS = sized(7, 1)
LAYERS = sized(100, 1)


def seconds(engine, layers):
    gc.collect()
    start = time.perf_counter()
    engine.prepare(mlp("deep", (16,) * (layers + 1), replicas=4, micro_batch=2))()
    return time.perf_counter() - start


def one_round(engine):
    """Ten short runs take as long as the long one and surround it, so the machine's drift touches both alike."""
    times = [seconds(engine, layers) for layers in [LAYERS] * 5 + [10 * LAYERS] + [LAYERS] * 5]
    long = times.pop(5)
    return long, long / statistics.mean(times)


def main():
    for name, engine in (("popart", with_popart), ("popxl", with_popxl)):
        seconds(engine, 10)  # Imports and caches.
        long, ratio = map(statistics.median, zip(*(one_round(engine) for _ in range(ROUNDS))))
        report(f"{name}: {10 * LAYERS:,} layers ({long:.2f} s) against {LAYERS}", ratio, at_most=12)
