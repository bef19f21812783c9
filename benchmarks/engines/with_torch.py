"""PyTorch: the whole batch with no replicas, or DistributedDataParallel with one gloo process per replica."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn import functional as F

from benchmarks.workloads import ADAM


class Layers:
    add, relu, mean = map(staticmethod, (torch.add, F.relu, torch.mean))

    def linear(self, x, w, b):
        return F.linear(x, w.T, b)

    def gelu(self, x):
        return F.gelu(x, approximate="tanh")

    def layer_norm(self, x, gain, bias):
        return F.layer_norm(x, gain.shape, gain, bias)

    def attention(self, q, k, v, heads):
        split = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)

    def gather(self, table, tokens):
        return F.embedding(tokens, table)

    def scores(self, x, table):
        return F.linear(x.flatten(0, 1), table)

    def conv(self, x, w, stride):
        return F.conv2d(x, w, stride=stride, padding=1)

    def global_mean(self, x):
        return x.mean((2, 3))


class Model(torch.nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.workload = workload
        self.weights = torch.nn.ParameterDict({name: torch.from_numpy(w) for name, w in workload.weights().items()})
        for name in workload.frozen:
            self.weights[name].requires_grad_(False)

    def forward(self, x):
        return self.workload.forward(Layers(), self.weights, x)


def _training_step(model, workload, x, labels):
    if workload.optimizer is None:
        return torch.no_grad()(lambda: F.cross_entropy(model(x), labels.long()).item())
    if workload.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), workload.learning_rate, fused=True)
    else:  # PyTorch has no Lamb, so Lamb is compared with Adam.
        betas = ADAM["beta1"], ADAM["beta2"]
        optimizer = torch.optim.Adam(model.parameters(), workload.learning_rate, betas, ADAM["eps"], fused=True)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels.long())
        loss.backward()
        if workload.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), workload.clip_norm, foreach=True)
        optimizer.step()
        return loss.item()

    return step


def _replica_step(workload, build, rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=workload.replicas)
    model = torch.nn.parallel.DistributedDataParallel(build(workload), gradient_as_bucket_view=True)
    local_step = _training_step(model, workload, *(torch.from_numpy(array[0, rank]) for array in workload.batches()))

    def step():
        loss = torch.tensor(local_step())
        dist.all_reduce(loss)
        return loss.item() / workload.replicas

    return step


def _follow(workload, build, rank, store, go):
    step = _replica_step(workload, build, rank, store)
    while go.acquire():  # Asleep between steps, so that the other engines have the machine.
        step()


def prepare(workload, form, build=Model):
    if form == "flat":
        return _training_step(
            build(workload), workload, *(torch.from_numpy(a).flatten(0, 2) for a in workload.batches())
        )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder, context = tempfile.TemporaryDirectory(), torch.multiprocessing.get_context("fork")
    signals = [context.Semaphore(0) for _ in range(1, workload.replicas)]
    for rank, go in enumerate(signals, start=1):
        context.Process(target=_follow, args=(workload, build, rank, f"{folder.name}/store", go), daemon=True).start()
    own_step = _replica_step(workload, build, 0, f"{folder.name}/store")

    def step(folder=folder):  # Holds the folder, which is deleted with its last reference.
        for go in signals:
            go.release()
        return own_step()

    return step
