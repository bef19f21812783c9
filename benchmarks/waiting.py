"""Waiting ranks must not starve working ones: 8 ranks on 2 cores, against one rank on the same cores."""

import os

from benchmarks.sizes import cases
from benchmarks.targets import report
from benchmarks.worker import Contender, measure

ROUNDS = 3


def main():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])  # The workers inherit it.
    try:
        for workload in cases(["mlp", "transformer", "convolutions"]):
            contenders = {
                "one": Contender("popxl", workload, threads=2),
                "eight": Contender("popxl", workload, ranks=8, threads=1),
            }
            one, eight = measure(contenders, ROUNDS).values()
            report(f"{workload}: 8 ranks on 2 cores against 1 rank", eight.seconds / one.seconds, at_most=2)
    finally:
        os.sched_setaffinity(0, allowed)
