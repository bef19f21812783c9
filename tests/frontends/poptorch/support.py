"""Small models, and PyTorch's own training as the reference."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import poptorch


class Classifier(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.dropout, self.head = nn.Linear(6, 8), nn.Dropout(dropout), nn.Linear(8, 3)

    def forward(self, x, labels=None):
        logits = self.head(self.dropout(self.hidden(x).tanh()))
        return logits if labels is None else F.cross_entropy(logits, labels)


class Function(nn.Module):
    """A function as a module. Its first arguments are the `weights`."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, *args, **kwargs):
        return self.function(*self.weights, *args, **kwargs)


def on_device(function, *args, options=None):
    return poptorch.inferenceModel(Function(function), options)(*args)


def batch(samples=8, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(samples, 6, generator=generator), torch.randint(3, (samples,), generator=generator)


def replicated(replicas=1, accumulation=1, iterations=1):
    options = poptorch.Options().replicationFactor(replicas).deviceIterations(iterations)
    options.Training.gradientAccumulation(accumulation)
    return options


def group_weights(executor, size, *names):
    """Give each group of `size` replicas, as far apart as can be, its own entry of these weights."""
    settings = poptorch.CommGroupType.Orthogonal, size, poptorch.VariableRetrievalMode.OnePerGroup
    executor.per_replica_params.update(dict.fromkeys(names, settings))


def step_in_pytorch(model, optimizer, inputs, micro_batches=1):
    """Average the gradients of the micro-batches, and return their losses."""
    optimizer.zero_grad()
    losses = torch.stack([model(*part) for part in zip(*(x.chunk(micro_batches) for x in inputs))])
    losses.mean().backward()
    optimizer.step()
    return losses.detach()


def assert_trains_like_pytorch(model, make_optimizer, inputs, options=None, reference_optimizer=None, **tolerances):
    """Take three steps on both, compare the parameters, and return the executor and PyTorch's model."""
    options = options or poptorch.Options()
    reference, start = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = (reference_optimizer or make_optimizer)(reference)
    executor = poptorch.trainingModel(model, options, make_optimizer(model))
    for _ in range(3):
        executor(*inputs)
        step_in_pytorch(
            reference, optimizer, inputs, options.replication_factor * options.Training.gradient_accumulation
        )
    torch.testing.assert_close(dict(model.named_parameters()), dict(reference.named_parameters()), **tolerances)
    assert not all(torch.allclose(a, b, atol=1e-4) for a, b in zip(model.parameters(), start.parameters()))
    return executor, reference


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
