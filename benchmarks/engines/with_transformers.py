"""distilgpt2 from `transformers`, on PopTorch's replicas or in either of PyTorch's forms."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel

import poprep
import poptorch
from benchmarks.engines import with_torch
from benchmarks.sizes import sized
from benchmarks.workloads import ADAM

TOKENS, VOCABULARY = 32, sized(50257, 50)
_open_traces = ExitStack()


def distilgpt2():
    """Build it from its configuration, with the same random weights in every process."""
    torch.manual_seed(0)
    sizes = sized({"n_layer": 6}, {"n_layer": 1, "n_embd": 24})
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes))


class Model(torch.nn.Module):
    """Dropout is off, so that the engines' losses can be compared."""

    def __init__(self, workload):
        super().__init__()
        self.model = distilgpt2().eval()

    def forward(self, tokens, labels=None):
        logits = self.model(tokens, use_cache=False).logits.flatten(0, 1)
        return logits if labels is None else F.cross_entropy(logits, labels)


def prepare(workload, form):
    workload = replace(workload, sample_shape=(TOKENS,), label_shape=(TOKENS,), vocabulary=VOCABULARY)
    if form not in ("poptorch", "traced"):
        return with_torch.prepare(workload, form, Model)
    model = Model(workload)
    if workload.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), workload.learning_rate)
    else:
        betas = ADAM["beta1"], ADAM["beta2"]
        optimizer = torch.optim.Adam(model.parameters(), workload.learning_rate, betas, ADAM["eps"])
    options = poptorch.Options().replicationFactor(workload.replicas).useIpuModel(True)
    executor = poptorch.trainingModel(model, options, optimizer)
    tokens, labels = (torch.from_numpy(array).flatten(0, 2) for array in workload.batches())
    if form == "traced":
        _open_traces.enter_context(poprep.trace(executor))
    return lambda: executor(tokens, labels).mean().item()
