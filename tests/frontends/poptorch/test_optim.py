"""Optimizers, schedulers and their state."""

import copy
import pickle

import pytest
import torch

import poptorch
from poptorch import optim
from tests.frontends.poptorch.support import (
    Classifier,
    assert_same,
    assert_trains_like_pytorch,
    batch,
    replicated,
    step_in_pytorch,
)

CASES = [
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "loss_scaling": 64}),
    (optim.SGD, {"momentum": 0.9, "use_combined_accum": True, "velocity_scaling": 8}),
    (torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
    (torch.optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (torch.optim.AdamW, {"eps": 1e-3}),
    (optim.AdamW, {"bias_correction": False, "loss_scaling": 8}),
    (optim.LAMB, {"max_weight_norm": 0.5}),
    (torch.optim.RMSprop, {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("kind", "settings"), CASES, ids=lambda x: getattr(x, "__name__", None) or "-".join(x))
def test_replicas_and_accumulation_match_steps_on_the_cpu(kind, settings):
    def make(model):
        groups = [{"params": model.hidden.parameters(), "lr": 0.03}, {"params": model.head.parameters()}]
        return kind(groups, lr=0.01, **settings)

    assert_trains_like_pytorch(Classifier(), make, batch(), replicated(2, accumulation=2), rtol=1e-4, atol=1e-5)


def test_the_gradients_joint_norm_is_clipped():
    def clipping(model):
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.1)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    assert_trains_like_pytorch(
        Classifier(),
        lambda model: optim.AdamW(model.parameters(), 0.1, eps=0.1, max_grad_norm=0.1),
        batch(),
        replicated(4),
        clipping,
    )


def test_sgd_s_clipping_of_the_sum_is_warned_of(capsys):
    model = Classifier()
    poptorch.trainingModel(model, replicated(4), optim.SGD(model.parameters(), 1, max_grad_norm=0.1))(*batch())
    steps = [(a - b).flatten() for a, b in zip(model.parameters(), Classifier().parameters())]
    assert torch.cat(steps).norm().item() == pytest.approx(0.1 / 4, rel=1e-3)
    assert "max_grad_norm limits" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.AdamW])
def test_a_scheduler_acts_at_set_optimizer(kind):
    model, reference = Classifier(), Classifier()
    ours, theirs = (kind(x.parameters(), lr=0.1) for x in (model, reference))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, theirs)]
    executor = poptorch.trainingModel(model, optimizer=ours)
    for _ in range(3):
        executor(*batch())
        step_in_pytorch(reference, theirs, batch())
        for scheduler in schedulers:
            scheduler.step()
        executor.setOptimizer(ours)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_constant_setting_cannot_change():
    model = Classifier()
    optimizer = optim.Adam(model.parameters(), eps=1e-6)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    executor.compile(*batch())
    optimizer.param_groups[0]["eps"] = 1e-3
    executor.setOptimizer(optimizer)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(poptorch.Error, match="not a valid replacement"):
        executor.setOptimizer(optimizer)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (torch.optim.Adagrad, AssertionError),
        (lambda parameters: torch.optim.Adam(parameters, amsgrad=True), ValueError),
        (lambda parameters: torch.optim.SGD(parameters, maximize=True), ValueError),
    ],
)
def test_what_a_device_cannot_do_is_refused(make, error):
    model = Classifier()
    with pytest.raises(error, match="supported"):
        poptorch.trainingModel(model, optimizer=make(model.parameters()))(*batch())


def through_state_dicts(executor, optimizer):
    model = Classifier()
    new = optim.Adam(model.parameters(), lr=5)
    resumed = poptorch.trainingModel(model, replicated(2), new)
    resumed(*batch(seed=9))
    resumed.load_state_dict(executor.state_dict())
    new.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return resumed


def through_destroy(executor, optimizer):
    executor.destroy()
    return poptorch.trainingModel(executor, replicated(2), optimizer)


def through_detaching(executor, optimizer):
    executor.detachFromDevice()
    return executor


def through_pickle(executor, optimizer):
    return pickle.loads(pickle.dumps(executor))


@pytest.mark.parametrize("resume", [through_state_dicts, through_destroy, through_detaching, through_pickle])
def test_the_state_survives(resume):
    def start():
        model = Classifier()
        optimizer = optim.Adam(model.parameters(), lr=0.1)
        executor = poptorch.trainingModel(model, replicated(2), optimizer)
        executor(*batch())
        return executor, optimizer

    steady, resumed = start()[0], resume(*start())
    for executor in (steady, resumed):
        executor(*batch(seed=2))
    assert_same(resumed.state_dict(), steady.state_dict())
