"""What PopTorch's checks cost: the share of a training step of distilgpt2 that passes before its program starts.

In that time a call compares its arguments, the model, the weights and the optimizer with what it recorded.
"""

import statistics
import time

import torch

import poptorch
from benchmarks.engines.with_transformers import TOKENS, VOCABULARY, distilgpt2
from benchmarks.sizes import sized
from benchmarks.targets import report

STEPS = sized(9, 1)


def main():
    model = distilgpt2().train()
    options = poptorch.Options().useIpuModel(True)  # One replica gives the shortest step, and so the largest share.
    executor = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters(), lr=1e-4))
    tokens = torch.randint(VOCABULARY, (1, TOKENS))

    def share_of_checks():
        start = time.perf_counter()
        executor(input_ids=tokens, labels=tokens, use_cache=False)
        seconds = time.perf_counter() - start
        return 1 - executor.getComputeLatency()[0] / seconds

    for _ in range(2):  # The first calls compile, and send the weights.
        share_of_checks()
    share = statistics.median(share_of_checks() for _ in range(STEPS))
    executor.destroy()
    report("the checks' share of a step", 100 * share, at_most=5, unit="%")
