"""Long attention and checkpointed layers train as in PyTorch, without holding all their activations."""

import tracemalloc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import poptorch
from tests.frontends.poptorch.support import Function, assert_trains_like_pytorch


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


def peak_of_a_step(model, x):
    executor = poptorch.trainingModel(model, optimizer=sgd(model))
    executor.compile(x)
    tracemalloc.start()
    try:
        executor(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        executor.destroy()


def attention(weight, x):
    query, key, value = (x @ weight).view(1, len(x), 3, 2, 16).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).square().mean()


def written_out(weight, x):
    query, key, value = (x @ weight).view(1, len(x), 3, 2, 16).permute(2, 0, 3, 1, 4)
    return ((query @ key.mT / 4).softmax(-1) @ value).square().mean()


@pytest.mark.parametrize("forward", [attention, written_out])
def test_long_attention_never_holds_one_heads_scores(forward, monkeypatch):
    monkeypatch.setenv("POPREP_THREADS", "1")
    torch.manual_seed(0)
    model, length = Function(forward, nn.Parameter(torch.randn(8, 96) / 2)), 4096
    assert_trains_like_pytorch(model, sgd, [torch.randn(1100, 8)], rtol=1e-4, atol=1e-5)[0].destroy()
    assert peak_of_a_step(model, torch.randn(length, 8)) < 4 * length**2


def test_checkpointed_layers_save_the_hosts_memory():
    def layer(weight, x):
        return x + (x @ weight).tanh() @ weight.T / 100

    def model(call):
        def forward(weight, x):
            for _ in range(12):
                x = call(layer, weight, x)
            return x.square().mean()

        return Function(forward, nn.Parameter(torch.randn(16, 1024) / 4))

    x = torch.randn(2048, 16)
    saving = model(lambda *arguments: checkpoint(*arguments, use_reentrant=False))
    assert_trains_like_pytorch(saving, sgd, [x], rtol=1e-4, atol=1e-5)[0].destroy()
    assert 2 * peak_of_a_step(saving, x) < peak_of_a_step(model(lambda function, *inputs: function(*inputs)), x)
