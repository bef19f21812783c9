"""The model in `files/*.poptorch`. Their pickles name this module and its class, so neither may move."""

import torch
from torch import nn

import poptorch


class Kept(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.gain = nn.Parameter(torch.tensor([[1.0], [2.0]]))
        poptorch.BeginBlock(self.hidden, "a")
        poptorch.BeginBlock(self.head, "b")

    def forward(self, batch, scale=1):
        logits = self.head(nn.functional.dropout(self.norm(self.hidden(batch["x"])), 0.25, self.training))
        logits = logits * self.gain * scale
        return {"logits": (logits, torch.ones(2), logits), "loss": nn.functional.cross_entropy(logits, batch["y"])}


def executor(training):
    model, options = Kept().train(training), poptorch.Options().replicationFactor(2).randomSeed(5)
    options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a").ipu(1), poptorch.Stage("b").ipu(0)))
    options.Precision.setPartialsType(torch.float16)
    options.anchorTensor("bias", "head.bias", poptorch.OutputMode.All)
    options._Popart.set("defaultBufferingDepth", 2)
    if training:
        options.Training.gradientAccumulation(2)
        sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
        options.TensorLocations.setOptimizerLocation(sharded.minElementsForReplicatedTensorSharding(8))
        result = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), lr=0.05))
    else:
        result = poptorch.inferenceModel(model, options)
    result.gain.replicaGrouping(poptorch.CommGroupType.NoGrouping, 1, poptorch.VariableRetrievalMode.OnePerGroup)
    return result


def batch():
    return {"x": torch.arange(64.0).reshape(16, 4).sin(), "y": torch.arange(16) % 3}
