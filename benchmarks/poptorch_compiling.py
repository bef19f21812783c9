"""Time to the end of an executor's first step, for small models of many ops, in steps of plain PyTorch."""

import statistics
import time

import torch
from torch import nn

from benchmarks.engines.with_models import trainer
from benchmarks.sizes import sized
from benchmarks.targets import report
from benchmarks.torch_models import MODELS, Model


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 32)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state.square().mean()


def unrolled(length):
    return Model(f"a GRUCell unrolled {length} times", (2, 1, 4), Unrolled, lambda n: (torch.randn(n, length, 16),))


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main():
    trainer(unrolled(2), "poptorch")()  # Imports and caches.
    for spec in (unrolled(sized(400, 3)), MODELS["deep"]):
        plain = trainer(spec, "flat")
        step = statistics.median(seconds(plain) for _ in range(sized(20, 1)))
        first = seconds(trainer(spec, "poptorch"))
        report(f"{spec.title} ({first:.1f} s) against a step of PyTorch", first / step, at_most=100)
