"""One of `torch_models` with AdamW: on PopTorch's replicas, or in plain PyTorch on the whole global batch."""

import math

import torch

from benchmarks.torch_models import MODELS

RATE = 1e-4


def prepare(workload, name, form):
    return trainer(MODELS[name], form)


def trainer(spec, form):
    """`form` is "poptorch", "flat", or "pieces", which is PyTorch on one micro-batch after another."""
    torch.manual_seed(0)
    (replicas, accumulation, micro_batch), model = spec.layout, spec.build().train()
    batch = spec.batch(math.prod(spec.layout))
    if form == "poptorch":
        import poptorch

        options = poptorch.Options().replicationFactor(replicas).useIpuModel(True).outputMode(poptorch.OutputMode.All)
        options.Training.gradientAccumulation(accumulation)
        if spec.adapt:
            spec.adapt(model, options)
        executor = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters(), RATE))
        return lambda: executor(*batch).mean().item()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    pieces = [batch] if form == "flat" else list(zip(*(x.split(micro_batch) for x in batch)))

    def step():
        optimizer.zero_grad()
        loss = sum(model(*piece) for piece in pieces) / len(pieces)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
