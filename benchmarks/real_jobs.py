"""Steps with accumulation, embeddings and 16-bit types, against PyTorch on the whole batch with its fused optimizer."""

import numpy as np

from benchmarks.sizes import cases
from benchmarks.targets import report
from benchmarks.worker import Contender, measure
from benchmarks.workloads import WORKLOADS

TARGETS = {
    "accumulating": (1.5, 0.9),
    "embedding": (2, 0.7),
    "bert": (1, 2),
    "distilgpt2": (1.3, 2.5),
    "inference": (1.3, None),
}
"""The time as a multiple of PyTorch's, and the memory in GB."""
FORMS = {
    "PopART": ("popart", {}),
    "PopXL": ("popxl", {}),
    "PopART, callbacks": ("popart", {"callbacks": True}),
    "PopART, running mean": ("popart", {"running_mean": True}),
    "PopXL, accumulate_mean_": ("popxl", {"running_mean": True}),
    "PopART, float16": ("popart", {"dtype": "float16"}),
}
FEW_REPLICAS = 16


def against_pytorch(workload, most_times, most_gigabytes, forms=FORMS):
    print(WORKLOADS[workload].title)
    forms = {name: form for name, form in forms.items() if WORKLOADS[workload].accumulation > 1 or "mean" not in name}
    contenders = {name: Contender(engine, workload, options) for name, (engine, options) in forms.items()}
    results = measure({"PyTorch": Contender("torch", workload, {"form": "flat"})} | contenders, rounds=3)
    pytorch = results.pop("PyTorch")
    print(f"  PyTorch: {pytorch.seconds * 1e3:.1f} ms, {pytorch.megabytes / 1e3:.2f} GB")
    for name, result in results.items():
        np.testing.assert_allclose(result.losses[0], pytorch.losses[0], rtol=1e-2, err_msg=name)
        if "16" not in name:
            np.testing.assert_allclose(result.losses, pytorch.losses, rtol=2e-3, err_msg=name)
        report(f"{name}: time against PyTorch", result.seconds / pytorch.seconds, at_most=most_times)
        if most_gigabytes:
            report(f"{name}: memory", result.megabytes / 1e3, at_most=most_gigabytes, unit="GB")


def replicas_at_one_batch(workload):
    spec = WORKLOADS[workload]
    batch = spec.replicas * spec.micro_batch
    sizes = {count: {"replicas": count, "micro_batch": batch // count} for count in (FEW_REPLICAS, 256)}
    few, many = measure({n: Contender("popart", workload, sizes=own) for n, own in sizes.items()}, rounds=3).values()
    report(f"{workload}: 256 replicas against {FEW_REPLICAS}", many.seconds / few.seconds, at_most=2)


def number_formats(workload):
    formats = {
        "float32": {},
        "bfloat16": {"dtype": "bfloat16"},
        "float16": {"dtype": "float16"},
        "stochastic": {"dtype": "float16", "stochastic": True},
    }
    results = measure({name: Contender("popart", workload, options) for name, options in formats.items()}, rounds=3)
    times = {name: result.seconds for name, result in results.items()}
    report(f"{workload}: bfloat16 against float32", times["bfloat16"] / times["float32"], at_most=1.3)
    report(f"{workload}: stochastic rounding against float16", times["stochastic"] / times["float16"], at_most=1.3)


def main():
    for workload, targets in cases(TARGETS.items()):
        against_pytorch(workload, *targets)
    print("Replicas and number formats")
    for workload in cases(["accumulating", "embedding"]):
        replicas_at_one_batch(workload)
    for workload in cases(["transformer", "convolutions", "accumulating"]):
        number_formats(workload)
