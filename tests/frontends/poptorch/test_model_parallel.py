"""Whole model-parallel jobs against plain PyTorch on the whole batch, and weights that `forward` writes to."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poprep
import poptorch
from poprep.testing import assert_replicas_in_sync, assert_same_on_ranks
from poptorch import CommGroupType, VariableRetrievalMode
from poptorch import collectives as C
from tests.frontends.poptorch.support import Function, assert_trains_like_pytorch, batch, group_weights, replicated

MAX_NORM = 0.1


class Parallel(nn.Module):
    """With `ways`, the weights in `axes` get a first axis of parts. Without, it is an ordinary model."""

    axes = {}  # noqa: RUF012
    shares_inputs = False

    def __init__(self, ways, **shapes):
        super().__init__()
        self.group, generator = ways and C.Group(ways), torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            w = torch.randn(shape, generator=generator) / 2
            is_cut = ways and name in self.axes
            setattr(self, name, nn.Parameter(torch.stack(w.chunk(ways, self.axes[name])) if is_cut else w))

    def whole(self):
        return {
            name: torch.cat(list(w), self.axes[name]) if name in self.axes else w for name, w in self.named_parameters()
        }


class TensorParallel(Parallel):
    """Two blocks, with weights that are not cut before, inside and after them."""

    axes, shares_inputs = {"up": 1, "down": 0}, True

    def __init__(self, ways=None):
        super().__init__(ways, first=(6, 6), up=(6, 8), gain=(1,), down=(8, 6), head=(6, 3))

    def forward(self, x, labels):
        x = x @ self.first
        for _ in range(2):
            y = ((C.copy_to_group(x, self.group) if self.group else x) @ self.up * self.gain).tanh() @ self.down
            x = x + (C.reduce_from_group(y, self.group) if self.group else y)
        return F.cross_entropy(x @ self.head, labels)


class Experts(Parallel):
    """Each token goes to the best of 4 experts. Each expert has room for all of a replica's tokens."""

    axes = {"experts": 0}  # noqa: RUF012

    def __init__(self, ways=None):
        super().__init__(ways, router=(6, 4), experts=(4, 6, 3))

    def forward(self, x, labels):
        gate, choice = (x @ self.router).softmax(-1).max(-1)
        if not self.group:
            return F.cross_entropy(gate[:, None] * torch.einsum("ti,tio->to", x, self.experts[choice]).tanh(), labels)
        slots = F.one_hot(choice, 4).T[..., None] * x
        results = (C.all_to_all(slots, self.group, 0, 1) @ self.experts).tanh()
        return F.cross_entropy(gate[:, None] * C.all_to_all(results, self.group, 1, 0).sum(0), labels)


class Contrastive(Parallel):
    """Each sample must pick out its own other half among those of the whole batch."""

    def __init__(self, ways=None):
        super().__init__(ways, left=(3, 4), right=(3, 4), temperature=(1,))

    def forward(self, x, labels):
        a, b = F.normalize(x[:, :3] @ self.left), F.normalize(x[:, 3:] @ self.right)
        own = torch.arange(len(x))
        if self.group:
            b, own = C.all_gather(b), own + len(x) * C.replica_index()
        return F.cross_entropy(a @ b.T * self.temperature.exp(), own)


MODELS = [TensorParallel, Experts, Contrastive]


def executor_of(kind, ways, replicas, accumulation=1, strategy="Post"):
    """Momentum and clipping show a gradient of the wrong size, which Adam would hide. The state is sharded."""
    model, options = kind(ways), replicated(replicas, accumulation)
    if kind.shares_inputs:
        options.inputReplicaGrouping(ways, CommGroupType.Consecutive)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy[strategy])
    sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(2)
    options.TensorLocations.setOptimizerLocation(sharded).setWeightLocation(sharded)
    optimizer = poptorch.optim.SGD(
        model.parameters(), lr=1, momentum=0.9, use_combined_accum=False, max_grad_norm=MAX_NORM
    )
    executor = poptorch.trainingModel(model, options, optimizer)
    group_weights(executor, replicas // ways, *kind.axes)
    executor.compile(*batch(16))
    return executor, optimizer


@functools.cache
def in_pytorch(kind, steps):
    model = kind()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(*batch(16, step)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
        optimizer.step()
    return dict(model.named_parameters())


@pytest.mark.parametrize("kind", MODELS)
def test_4_ways_then_2_then_one_replica_follow_pytorch(kind, tmp_path):
    for step, (ways, replicas) in enumerate([(4, 8), (2, 4), (1, 1)]):
        executor, optimizer = executor_of(kind, ways, replicas)
        if step:
            poprep.load_checkpoint(executor, tmp_path / "last.h5", regroup=kind.axes)
        executor(*batch(16, step))
        torch.testing.assert_close(executor.whole(), in_pytorch(kind, step + 1))
        assert all(optimizer.state[w]["momentum_buffer"].shape == w.shape for w in executor.parameters())
        assert_replicas_in_sync(executor)
        poprep.save_checkpoint(executor, tmp_path / "last.h5")
        executor.destroy()


@pytest.mark.parametrize("strategy", ["Post", "Running"])
def test_either_mean_of_accumulated_gradients_is_over_all_replicas(strategy):
    executor, _ = executor_of(TensorParallel, 2, 4, 2, strategy)
    executor(*batch(16, 0))
    torch.testing.assert_close(executor.whole(), in_pytorch(TensorParallel, 1))


def train_all():
    weights = []
    for kind in MODELS:
        executor, _ = executor_of(kind, 4, 8)
        weights += [executor(*batch(16, step)).numpy() for step in range(2)]
        weights += [w.detach().numpy() for w in executor.parameters()]
    return weights


@pytest.mark.slow
def test_the_same_bits_on_1_2_and_4_ranks():
    assert_same_on_ranks(train_all, (1, 2, 4), timeout=280)


def test_per_replica_params_is_the_table_behind_replica_grouping():
    model = Function(lambda w, x: w * x, torch.tensor([[1.0], [2.0]]))
    model.tied = model.weights[0]
    executor = poptorch.inferenceModel(model, replicated(2))
    settings = CommGroupType.NoGrouping, 0, VariableRetrievalMode.OnePerGroup
    executor.tied.replicaGrouping(*settings)
    assert executor.per_replica_params == {"tied": settings}
    executor.per_replica_params = {"weights.0": settings}
    with pytest.raises(poptorch.Error, match="no such parameter"):
        executor.per_replica_params["w"] = settings
    assert executor(torch.ones(2)).tolist() == [1, 2]
    with pytest.raises(poptorch.Error, match="before the model is compiled"):
        del executor.per_replica_params["tied"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def test_max_norm_shrinks_the_rows_that_any_replica_reads():
    model = Function(
        lambda w, rows: F.mse_loss(F.embedding(rows, w, max_norm=1.5), torch.ones(len(rows), 6)), batch(6)[0]
    )
    reference, rows = copy.deepcopy(model), torch.tensor([0, 2, 5, 0])
    executor, optimizer = poptorch.trainingModel(model, replicated(2), sgd(model)), sgd(reference)
    for _ in range(2):
        executor(rows)
        optimizer.zero_grad()
        reference(rows).backward()
        optimizer.step()
    torch.testing.assert_close(model.weights[0], reference.weights[0])
    assert_replicas_in_sync(executor)


def writing(new_value):
    def forward(w, x):
        with torch.no_grad():
            w.copy_(new_value(w, x))
        return F.mse_loss(w * x, torch.ones_like(x))

    return Function(forward, torch.linspace(-1, 1, 6))


def test_a_write_that_is_equal_on_all_replicas_trains_like_pytorch():
    assert_trains_like_pytorch(writing(lambda w, x: w.clamp(max=0.5)), sgd, batch(4)[:1], replicated(2))


def test_a_write_of_a_reduced_value_keeps_the_replicas_equal():
    model, x = writing(lambda w, x: C.all_reduce(x.sum(0))), batch(4)[0]
    executor = poptorch.trainingModel(model, replicated(2), torch.optim.SGD(model.parameters(), lr=0))
    executor(x)
    torch.testing.assert_close(model.weights[0].detach(), x.sum(0))
    assert_replicas_in_sync(executor)


@pytest.mark.parametrize(
    "new_value",
    [
        lambda w, x: x[0],
        lambda w, x: w + torch.rand(6),
        lambda w, x: w + C.replica_index(),
        lambda w, x: C.all_reduce(x[0], C.Group(2)),
    ],
)
def test_a_write_that_would_make_a_trained_weight_drift_is_refused(new_value):
    executor = poptorch.trainingModel(writing(new_value), replicated(4).broadcastBuffers(False))
    with pytest.raises(poptorch.Error, match=r"trained weight 'weights\.0'.*all_reduce"):
        executor(batch(4)[0])
