"""A training step in poprep's two front ends, against JAX and PyTorch."""

from pathlib import Path

import numpy as np

from benchmarks.sizes import cases
from benchmarks.targets import report
from benchmarks.worker import Contender, measure
from benchmarks.workloads import WORKLOADS

OURS = {"poprep, PopART": "popart", "poprep, PopXL": "popxl"}
JAX = {"JAX vmap": "vmap", "JAX shard_map": "shard_map"}
WHOLE_BATCH, DDP = "PyTorch, one batch", "PyTorch DDP"
SPEEDUPS = {"mlp": 7, "transformer": 1.5, "convolutions": 1.1}
MOST_PROCESSES = 16
PLOT = Path("build/benchmarks.svg")


def compare(workload, rounds):
    contenders = {name: Contender(engine, workload) for name, engine in OURS.items()}
    if workload in SPEEDUPS:  # For the wide MLP, JAX would hold 17 GB of gradients.
        contenders |= {name: Contender("jax", workload, {"form": form}) for name, form in JAX.items()}
    if WORKLOADS[workload].replicas <= MOST_PROCESSES:
        contenders[DDP] = Contender("torch", workload, {"form": "ddp"})
    contenders[WHOLE_BATCH] = Contender("torch", workload, {"form": "flat"})
    results = measure(contenders, rounds)
    print(WORKLOADS[workload].title)
    for name, result in results.items():
        print(f"  {name:<24}{result.seconds * 1e3:9.1f} ms{result.megabytes:8.0f} MB   loss {result.losses[-1]:.5f}")
        np.testing.assert_allclose(result.losses, results[WHOLE_BATCH].losses, rtol=1e-3, err_msg=name)
    return results


def plot(results):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(2, 2, figsize=(9, 4.4), layout="constrained")
    for panel, (workload, measured) in zip(panels.flat, results.items()):
        colours = ["#1f6fb2" if name in OURS else "#a8adb3" for name in measured]
        bars = panel.barh(list(measured), [result.seconds * 1e3 for result in measured.values()], color=colours)
        panel.bar_label(bars, [f"{r.seconds * 1e3:.0f} ms, {r.megabytes:.0f} MB" for r in measured.values()], padding=3)
        spec = WORKLOADS[workload]
        panel.set_title(f"{spec.title}, {spec.replicas} replicas x {spec.micro_batch}", loc="left")
        panel.invert_yaxis()
        panel.margins(x=0.5)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, metadata={"Date": None})


def main():
    results = {}
    for workload, speedup in cases(SPEEDUPS.items()):
        measured = results[workload] = compare(workload, rounds=10)
        fastest, leanest = (min(getattr(measured[name], figure) for name in JAX) for figure in ("seconds", "megabytes"))
        for name in OURS:
            report(f"{name}: speed against the faster JAX", fastest / measured[name].seconds, at_least=speedup)
            report(f"{name}: memory against the leaner JAX", measured[name].megabytes / leanest, at_most=0.5)
    measured = results["wide"] = compare("wide", rounds=3)
    for name, engine in OURS.items():
        report(f"{name}: time against PyTorch", measured[name].seconds / measured[WHOLE_BATCH].seconds, at_most=6)
        report(f"{name}: memory", measured[name].megabytes / 1e3, at_most=2, unit="GB")
        for options in ({"sharded": True}, {"streamed_rate": True}):
            (result,) = measure({name: Contender(engine, "wide", options)}, rounds=1).values()
            np.testing.assert_allclose(result.losses, measured[WHOLE_BATCH].losses, rtol=1e-3)
            label = f"{name}, {next(iter(options))} ({result.seconds:.1f} s a step): memory"
            report(label, result.megabytes / 1e3, at_most=2, unit="GB")
    plot(results)
    print(f"The plot is in {PLOT}.")
