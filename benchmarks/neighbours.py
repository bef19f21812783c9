"""The real jobs with one thing changed. None should cost more than twice as much for each sample."""

from dataclasses import replace

from benchmarks.sizes import cases
from benchmarks.targets import report
from benchmarks.worker import Contender, measure
from benchmarks.workloads import WORKLOADS

FEWER_REPLICAS = {"accumulating": 32, "embedding": 256, "bert": 8, "distilgpt2": 8}
"""Enough to share the cost of the optimizer's step, and few enough to be quick."""


def changes(workload):
    """Yield each change's name, and the engine's options and the workload's sizes that make it."""
    spec = replace(WORKLOADS[workload], replicas=FEWER_REPLICAS[workload])
    batch, last = spec.replicas * spec.micro_batch, [name for name in spec.weight_shapes if name.endswith("_w")][-2]
    yield "float32 weights, cast to float16", {"dtype": "float16", "cast": True}, {}
    yield "a frozen layer", {}, {"frozen": (last,)}
    yield "Lamb", {}, {"optimizer": "lamb"}
    yield "sharded weights", {"sharded": True}, {}
    yield "6 replicas", {}, {"replicas": 6, "micro_batch": max(1, batch // 6)}
    yield "8 times the accumulation", {}, {"accumulation": 8 * spec.accumulation, "replicas": spec.replicas // 4}
    if workload == "accumulating":
        yield "pipelining", {"stages": 2}, {}
    if spec.replicas <= 32:  # Each group has weights of its own to hold and to update.
        yield "groups of 4", {"group": 4}, {"replicas": 8, "micro_batch": batch // 8}


def seconds_per_sample(workload, options, sizes):
    options = options | {"ipu_model": True}  # distilgpt2's state, sharded over 2 replicas, does not fit a real IPU.
    (result,) = measure({workload: Contender("popart", workload, options, sizes)}, rounds=2).values()
    spec = replace(WORKLOADS[workload], **sizes)
    return result.seconds / (spec.replicas * spec.accumulation * spec.micro_batch)


def main():
    for workload, replicas in cases(FEWER_REPLICAS.items()):
        print(WORKLOADS[workload].title)
        base = {"replicas": replicas}
        plain = seconds_per_sample(workload, {}, base)
        for name, options, sizes in changes(workload):
            report(name, seconds_per_sample(workload, options, base | sizes) / plain, at_most=2)
        if f"{workload}_odd" in WORKLOADS:
            report("an odd width", seconds_per_sample(f"{workload}_odd", {}, base) / plain, at_most=2)
