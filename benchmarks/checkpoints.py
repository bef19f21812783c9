"""Saving and loading 1 GB of weights, against NumPy's own files; and what a background save costs training."""

import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import poprep
import popxl
from benchmarks.sizes import sized
from benchmarks.targets import report
from poprep.testing import run_on_ranks

TENSORS = 16
ELEMENTS = sized(1 << 24, 1 << 8)
ROUNDS = sized(3, 1)


def session_of_weights(groups=1):
    rng, ir = np.random.default_rng(0), popxl.Ir(4)
    grouping, shape = ir.replica_grouping(group_size=4 // groups), (groups, -1) if groups > 1 else -1
    with ir.main_graph:
        for number in range(TENSORS):
            weight = popxl.variable(
                rng.random(ELEMENTS, np.float32).reshape(shape), name=f"w{number}", replica_grouping=grouping
            )
            weight += 1
    return popxl.Session(ir, "cpu", weights_to_host_on_exit=False)


def numpy_save(array, path):
    with open(path, "wb") as stream:
        np.save(stream, array)
        stream.flush()
        os.fsync(stream.fileno())


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def extra_tensors(work):
    """How far the work lifts the memory in use, counted in tensors."""
    before = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    work()
    return (tracemalloc.get_traced_memory()[1] - before) / (4 * ELEMENTS)


def stall(session, path, wait):
    """Return the seconds in the call to save, and how much later than usual the next two steps end."""
    undisturbed = seconds(lambda: [session.run() for _ in range(2)])
    start = time.perf_counter()
    saving = poprep.save_checkpoint(session, path, wait=wait)
    in_call = time.perf_counter() - start
    in_all = in_call + seconds(lambda: [session.run() for _ in range(2)]) - undisturbed
    if saving:
        saving.wait()
    return in_call, in_all


def stalls(session, path):
    """The best of a few rounds, for a blocking save and for one in the background."""
    return [np.min([stall(session, path, wait) for _ in range(ROUNDS)], axis=0).tolist() for wait in (True, False)]


def stalls_on_a_rank(path, groups):
    with session_of_weights(groups) as session:
        session.run()
        return stalls(session, path)


def report_stalls(job, blocking, background):
    for label, ours, lost in zip(("in its call", "with two steps"), background, blocking):
        report(f"a background save's stall {label}, {job} ({ours:.2f} s)", ours / lost, at_most=0.33)


def main():
    # The working directory, because a temporary one is often in memory, where syncing is free.
    with tempfile.TemporaryDirectory(dir=".") as folder, session_of_weights() as session:
        ours, theirs = Path(folder, "weights.h5"), Path(folder, "weights.npy")
        session.run()
        flat = np.random.default_rng(1).random(TENSORS * ELEMENTS, np.float32)
        works = {
            "np.save": lambda: numpy_save(flat, theirs),
            "save": lambda: poprep.save_checkpoint(session, ours),
            "np.load": lambda: np.load(theirs),
            "load": lambda: poprep.load_checkpoint(session, ours),
        }
        rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(ROUNDS)]
        best = {name: min(times[name] for times in rounds) for name in works}
        report(
            f"saving 1 GB ({best['save']:.2f} s) against np.save and fsync", best["save"] / best["np.save"], at_most=3
        )
        report(f"loading 1 GB ({best['load']:.2f} s) against np.load", best["load"] / best["np.load"], at_most=3)
        report_stalls("1 rank", *stalls(session, ours))
        for job, groups in (("2 ranks, tensor-parallel", 4), ("2 ranks, data-parallel", 1)):
            report_stalls(job, *run_on_ranks(stalls_on_a_rank, 2, ours.absolute(), groups)[0])
        tracemalloc.start()
        works["load"]()  # Replace the device's arrays with traced ones, so that freeing them is counted.
        for name in ("save", "load"):
            report(f"extra memory of a {name}, in tensors", extra_tensors(works[name]), at_most=1.5, unit="")
        tracemalloc.stop()
