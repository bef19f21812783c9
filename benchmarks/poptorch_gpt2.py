"""A training step of distilgpt2 under PopTorch, with 32 tokens for each replica, against PyTorch."""

import numpy as np

from benchmarks.targets import report
from benchmarks.worker import Contender, measure


def compare(replicas, optimizer, peer):
    sizes = {"replicas": replicas, "micro_batch": 1, "optimizer": optimizer, "learning_rate": 1e-4}
    contenders = {form: Contender("transformers", "mlp", {"form": form}, sizes) for form in ("poptorch", peer)}
    results = measure(contenders, rounds=3)
    print(f"distilgpt2, {replicas} replicas, {optimizer}")
    for form, result in results.items():
        print(f"  {form:<24}{result.seconds:9.2f} s{result.megabytes:8.0f} MB   loss {result.losses[-1]:.5f}")
    ours, theirs = results.values()
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-3)
    return ours, theirs


def main():
    ours, flat = compare(64, "adam", "flat")
    report("time against PyTorch on the whole batch", ours.seconds / flat.seconds, at_most=1.5)
    ours, ddp = compare(8, "sgd", "ddp")  # Its 16 processes would take more than 20 GB.
    report("time against DistributedDataParallel", ours.seconds / ddp.seconds, at_most=1)
    report("memory against DistributedDataParallel", ours.megabytes / ddp.megabytes, at_most=1)
