"""Two residual MLP blocks in PyTorch, cut 4 ways and trained with sharded Adam, with bugs that can be switched on.

A comment marks the line of each bug.
"""

import torch
from torch import nn

import poprep
import poptorch
from poptorch import CommGroupType, VariableRetrievalMode, collectives

WIDTH, HIDDEN = 8, 16


class Block(nn.Module):
    def __init__(self, ways, bug, dropout):
        super().__init__()
        self.ways, self.bug, self.dropout = ways, bug, dropout
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Parameter(torch.stack((torch.randn(WIDTH, HIDDEN) / 3).chunk(ways, 1)))
        self.down = nn.Parameter(torch.stack((torch.randn(HIDDEN, WIDTH) / 3).chunk(ways, 0)))
        self.bias = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        bug, model = self.bug, collectives.Group(self.ways)
        y = self.norm(x)
        if bug != "missing backward":
            y = collectives.copy_to_group(y, model)  # missing backward.
        y = nn.functional.gelu(y @ self.up)  # first product.
        if self.dropout:
            noise = torch.rand_like(y)  # noise.
            if bug == "one seed":
                noise = collectives.all_gather(noise[None])[0]  # one seed.
            y = y * (noise > self.dropout)
        if bug == "nan":
            y = y * (1 - 2.0 * (collectives.replica_index() == 6)).sqrt()  # nan.
        if bug == "detach":
            y = y.detach()
        y = y @ self.down  # product. detach.
        if bug == "early bias":
            y = y + self.bias  # early bias.
        if bug == "mean":
            y = collectives.all_reduce(y, model, "mean")  # mean.
        elif bug != "missing":
            group = collectives.Group(stride=self.ways) if bug == "grouping" else model
            y = collectives.reduce_from_group(y, group)  # missing. grouping.
        if bug == "twice":
            y = collectives.reduce_from_group(y, model)  # twice.
        if bug == "late dropout":
            y = nn.functional.dropout(y, 0.5)  # late dropout.
        y = y if bug == "early bias" else y + self.bias
        return x + y * (0.5 if bug == "scale" else 1.0)  # scale.


class Model(nn.Module):
    def __init__(self, ways, bug, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.bug, self.blocks = bug, nn.Sequential(Block(ways, "", dropout), Block(ways, bug, dropout))

    def forward(self, x):
        return nn.functional.mse_loss(self.blocks(x), x / 2, reduction="sum" if self.bug == "sum" else "mean")  # sum.


def traced(bug="", ways=4, copies=4, batch=8, dropout=0.25, steps=1):
    model = Model(ways, bug, dropout)
    options = poptorch.Options().replicationFactor(ways * copies).useIpuModel(True).randomSeed(1)
    options.inputReplicaGrouping(ways, CommGroupType.Consecutive)
    sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(8)
    options.TensorLocations.setOptimizerLocation(sharded)
    step = poptorch.trainingModel(model, options, torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4))
    for name in (name for name, _ in model.named_parameters() if name.endswith(("up", "down"))):
        step.per_replica_params[name] = CommGroupType.Orthogonal, copies, VariableRetrievalMode.OnePerGroup
    with poprep.trace(step) as trace:
        for number in range(steps):
            step(torch.randn(batch, WIDTH, generator=torch.Generator().manual_seed(number)))
    return trace
