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


@pytest.mark.parametrize(
    ("kind", "settings"), [("AdamW", {"eps": 0.1}), ("SGD", {}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1})]
)
def test_the_mean_gradient_s_norm_is_clipped(kind, settings):
    def clipping(model):
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **settings)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    def on_device(model):
        return getattr(optim, kind)(model.parameters(), 0.1, max_grad_norm=0.1, loss_scaling=8, **settings)

    assert_trains_like_pytorch(Classifier(), on_device, batch(), replicated(2, accumulation=2), clipping)


def test_a_new_loss_scale_changes_no_update():
    def trained(scales):
        model = Classifier()
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        executor = poptorch.trainingModel(model, optimizer=optimizer)
        for optimizer.loss_scaling in scales:
            executor(*batch())
        return model.state_dict()

    assert_same(trained([1, 64, 4]), trained([1, 1, 1]))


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


def test_a_new_optimizer_without_state_takes_over_the_last_one_s():
    model, reference = Classifier(), Classifier()
    executor = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters(), lr=0.1))
    theirs = torch.optim.Adam(reference.parameters())
    for rate, decay in ((0.1, 0), (0.05, 0), (0.02, 0.1)):
        executor.setOptimizer(torch.optim.Adam(model.parameters(), lr=rate, weight_decay=decay))
        theirs.param_groups[0].update(lr=rate, weight_decay=decay)
        executor(*batch())
        step_in_pytorch(reference, theirs, batch())
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def test_python_code_inside_the_step_is_refused():
    class Signed(torch.optim.SGD):
        def step(self):
            raise NotImplementedError

    model = Classifier()
    hooked = torch.optim.SGD(model.parameters())
    hooked.register_step_pre_hook(print)
    grouped = torch.optim.SGD([{"params": model.parameters(), "max_grad_norm": 1}])
    for optimizer, cause in ((Signed(model.parameters()), "Signed.step"), (hooked, "hook"), (grouped, "max_grad_norm")):
        with pytest.raises(poptorch.Error, match=cause):
            poptorch.trainingModel(model, optimizer=optimizer)(*batch())
        model.destroy()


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


@pytest.mark.parametrize(("setting", "expected"), [("maximize", 1.0 + 0.5 / 0.5), ("amsgrad", -1.0 - 0.5 / 1.0)])
def test_adamw_without_bias_correction_follows_its_settings_on_the_cpu(setting, expected):
    """The gradients 2 and 0 give the means 1 and 0.5, and the mean squares 3 and 0.75."""
    weight = torch.nn.Parameter(torch.zeros(()))
    settings = {"betas": (0.5, 0.25), "eps": 0, "weight_decay": 0, "bias_correction": False, setting: True}
    optimizer = optim.AdamW([weight], lr=3**0.5, **settings)
    for gradient in (2.0, 0.0):
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert weight.item() == pytest.approx(expected)
