"""Traces of PyTorch models: modules by name, planted bugs, and the comparison with eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poprep
import poptorch
from poprep.testing import assert_matches_pytorch
from tests.frontends.poptorch import planted_job, test_model_parallel
from tests.frontends.poptorch.planted_job import traced
from tests.planted import line_of

FINDINGS = {
    "missing": ("partial product", "product"),
    "grouping": ("partial product", "grouping"),
    "one seed": ("equal masks", "noise"),
    "nan": ("nan", "nan"),
    "early bias": ("partial product", "product"),
    "twice": ("summed twice", "twice"),
    "late dropout": ("unequal masks", "late dropout"),
    "missing backward": ("partial product", "first product"),
    **dict.fromkeys(["sum", "mean", "scale", "detach"]),
}


@pytest.fixture(scope="module")
def good():
    return traced()


def test_a_good_run_has_no_findings_and_agrees_with_one_replica(good):
    assert good.findings() == []
    assert good.groups("blocks.0") == np.arange(16).reshape(4, 4).tolist()
    one, many = (traced(ways=n, copies=n, dropout=0, steps=2) for n in (1, 4))
    assert poprep.first_difference(one, many, 1e-4, 1e-6) is None
    wrong = poprep.first_difference(one, traced("mean", dropout=0, steps=2), 1e-4, 1e-6)
    assert wrong.source == line_of("mean", planted_job)


@pytest.mark.parametrize("bug", FINDINGS)
def test_a_bug_is_located_at_its_own_line(good, bug):
    bad = traced(bug)
    difference = poprep.first_difference(good, bad)
    assert difference.source == line_of(bug, planted_job)
    assert difference.part == ("backward" if bug in ("missing backward", "detach") else "forward")
    assert difference.module == ("" if bug == "sum" else "blocks.1")
    expected = [(kind, line_of(line, planted_job)) for kind, line in filter(None, [FINDINGS[bug]])]
    assert [(x.kind, x.source) for x in bad.findings()] == expected


@pytest.mark.parametrize("kind", ["TensorParallel", "Experts", "Contrastive"])
def test_sound_model_parallelism_gives_no_finding(kind):
    step, _ = test_model_parallel.executor_of(getattr(test_model_parallel, kind), 4, 8)
    with poprep.trace(step) as trace:
        step(*test_model_parallel.batch(16))
    assert trace.findings() == []


class Net(nn.Module):
    def __init__(self, middle=None, loss=F.mse_loss):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last, self.loss = nn.Linear(5, 6), middle or nn.Tanh(), nn.Linear(6, 5), loss

    def forward(self, x):
        y = self.last(self.middle(self.first(x)))
        return y, self.loss(y, x)


def executor_of(model, replicas=4, accumulation=1, iterations=1):
    options = poptorch.Options().replicationFactor(replicas).deviceIterations(iterations).useIpuModel(True)
    options.Training.gradientAccumulation(accumulation)
    return poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))


X = torch.randn(32, 6, 5, generator=torch.Generator().manual_seed(0))


def test_a_module_s_value_and_gradient_have_its_own_shape_in_a_loaded_executable_too(tmp_path):
    eager, step = Net(), executor_of(Net())
    step.compileAndExport(tmp_path / "step.poptorch", X)
    hidden = eager.first(X)
    hidden.retain_grad()
    F.mse_loss(eager.last(hidden.tanh()), X).backward()
    for executor in (step, poptorch.load(tmp_path / "step.poptorch")):
        with poprep.trace(executor, only="first") as trace:
            executor(X)
        np.testing.assert_allclose(trace["first"], hidden.detach().reshape(4, 8, 6, 6), atol=1e-6)
        np.testing.assert_allclose(trace.gradient("first") / 4, hidden.grad.reshape(4, 8, 6, 6), atol=1e-8)
        np.testing.assert_allclose(trace.gradient("first.weight").mean(0), eager.first.weight.grad, atol=1e-7)


def test_a_trace_follows_its_own_executor_through_new_programs_and_changes_no_bit():
    step, other = executor_of(Net(nn.Dropout())), executor_of(Net(nn.Dropout()))
    with poprep.trace(step) as trace:
        for executor in (step, other):
            torch.manual_seed(1)
            executor(X), executor(X[:8])
    assert [trace.value("middle", run=run).shape for run in trace.runs] == [(4, 8, 6, 6), (4, 2, 6, 6)]
    assert all(map(torch.equal, step.parameters(), other.parameters()))


def test_a_matching_executor_is_left_as_it_was():
    step, untouched = (executor_of(Net(nn.Sequential(nn.LayerNorm(6), nn.Dropout())), 4, 2, 2) for _ in range(2))
    for executor in (step, untouched):
        torch.manual_seed(1)
        executor(X)
        state = torch.get_rng_state()
        assert_matches_pytorch(step, X) if executor is step else None
        assert torch.equal(state, torch.get_rng_state())
        executor(X)
    assert all(map(torch.equal, step.parameters(), untouched.parameters()))
    assert_matches_pytorch(poptorch.inferenceModel(Net(), poptorch.Options().replicationFactor(2)), x=X)


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * len(dy)


class Doubling(nn.Module):
    def forward(self, x):
        return WrongSlope.apply(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Net(nn.BatchNorm1d(6)), "The result of the module 'middle' differs"),
        (Net(Doubling()), "The gradient of the output of the module 'first' differs"),
        (Net(loss=lambda y, x: (y - x).square().sum()), "The model's output 1 differs"),
    ],
)
def test_the_first_module_that_differs_from_pytorch_is_named(model, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_pytorch(executor_of(copy.deepcopy(model)), X)


def test_what_eager_pytorch_cannot_repeat_is_refused():
    with pytest.raises(poptorch.Error, match="draws other random numbers"):
        assert_matches_pytorch(executor_of(Net(loss=lambda y, x: F.mse_loss(y, torch.randn_like(x)))), X)
    with pytest.raises(poptorch.Error, match="grouped weights"):
        assert_matches_pytorch(test_model_parallel.executor_of(test_model_parallel.Experts, 4, 8)[0], X, X)
    with pytest.raises(TypeError, match="trainingModel"):
        assert_matches_pytorch(Net(), X)
