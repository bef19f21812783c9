"""What programs do between calls. Each habit runs in eager PyTorch and on executors, and must give the same values.

A habit takes a backend, whose `trainer` and `runner` stand for `trainingModel` and `inferenceModel`, and returns what
is to be compared.
"""

import copy
import dataclasses
import io
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import poptorch
from tests.frontends.poptorch.support import Classifier, batch

HABITS = []
TEMPERATURE = 1.0


def habit(function):
    HABITS.append(function)
    return function


class Eager:
    @staticmethod
    def trainer(model, optimizer):
        def step(*args, **kwargs):
            loss = model(*args, **kwargs)
            if torch.is_grad_enabled():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                model.zero_grad()
            return loss.detach()

        step.destroy = lambda: None
        return step

    @staticmethod
    def runner(model):
        return torch.no_grad()(lambda *args, **kwargs: model(*args, **kwargs))


class Device:
    @staticmethod
    def trainer(model, optimizer):
        return poptorch.trainingModel(model, poptorch.Options().useIpuModel(True), optimizer)

    @staticmethod
    def runner(model):
        return poptorch.inferenceModel(model, poptorch.Options().useIpuModel(True))


def start(on, kind=torch.optim.Adam, model=None, **settings):
    model = model or Classifier()
    optimizer = kind(model.parameters(), **{"lr": 0.05, **settings})
    return model, optimizer, on.trainer(model, optimizer)


def train(step, count=2):
    return [step(*batch(seed=seed)) for seed in range(count)]


def layer(forward, **attributes):
    """Return a module with this `forward` and these attributes."""
    module = type("Layer", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


X = torch.arange(1.0, 4)


@habit
def validating_under_no_grad(on):
    model, _, step = start(on, model=Classifier())
    model.dropout = nn.BatchNorm1d(8)
    losses = train(step)
    model.eval()
    with torch.no_grad():
        losses += train(step)
    model.train()
    return losses + train(step), model.state_dict()


@habit
def switching_an_inference_model_s_mode(on):
    model = nn.BatchNorm1d(6)
    run, results = on.runner(model), []
    for training in (True, False, True, False):
        model.train(training)
        results.append(run(batch()[0]))
    return results, model.state_dict()


@habit
def freezing_a_batch_norm(on):
    model = Classifier()
    model.dropout = nn.BatchNorm1d(8)
    _, _, step = start(on, torch.optim.SGD, model)
    losses = train(step)
    model.dropout.eval()
    return losses + train(step), model.state_dict()


@habit
def training_a_model_that_came_in_eval_mode(on):
    model, _, step = start(on, model=Classifier(0.5).eval())
    return train(step), model.state_dict()


@habit
def unfreezing_and_freezing(on):
    model, optimizer, step = start(on)
    losses = []
    for learns in (False, True, False, True):
        model.hidden.requires_grad_(learns)
        losses += train(step)
    return losses, model.state_dict(), optimizer.state_dict()["state"]


@habit
def a_new_head_in_a_new_group(on):
    model, optimizer, step = start(on)
    train(step)
    model.head = nn.Linear(8, 3)
    optimizer.add_param_group({"params": model.head.parameters(), "lr": 0.2})
    return train(step), model.state_dict(), optimizer.state_dict()["state"]


@habit
def an_optimizer_of_the_head_alone(on):
    model = Classifier()
    return train(on.trainer(model, torch.optim.AdamW(model.head.parameters(), 0.1))), model.state_dict()


@habit
def parameters_that_no_module_lists(on):
    scale = torch.ones(3, requires_grad=True)
    model = layer(lambda self, x: F.mse_loss(self.others[0](x * scale), x), others=[nn.Linear(3, 3)])
    step, run = on.trainer(model, torch.optim.Adam([scale, *model.others[0].parameters()], 0.1)), on.runner(model)
    return [(step(X), run(X)) for _ in range(3)], scale, model.others[0].state_dict()


@habit
def batches_of_several_shapes(on):
    model, optimizer, step = start(on)
    losses = [step(*batch(size)) for size in (8, 8, 3, 8, 12, 3)]
    run = on.runner(model)
    return losses, [run(batch(size)[0]) for size in (2, 5, 2)], optimizer.state_dict()["state"]


@habit
def calls_with_and_without_labels(on):
    run, (x, labels) = on.runner(Classifier()), batch()
    return run(x, labels), run(x), run(x, labels=labels)


@habit
def arguments_that_are_not_tensors(on):
    @dataclasses.dataclass
    class Settings:
        shift: float

    run = on.runner(layer(lambda self, x, power, mask, settings: x**power * torch.tensor(mask) + settings.shift))
    mask, settings = np.ones(3, np.float32), Settings(0)
    results = [run(X, 1, mask, settings), run(X, 2, mask, settings)]
    mask[0] = 5
    results.append(run(X, 2, mask, settings))
    settings.shift = 3
    return [*results, run(X, 2, mask, settings)]


def scheduled(make, kind=torch.optim.AdamW, **settings):
    def run(on):
        model, optimizer, step = start(on, kind, **settings)
        scheduler = make(optimizer)
        for seed in range(5):
            loss = step(*batch(seed=seed))
            scheduler.step(*[loss] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return model.state_dict()

    return run


for name, run in {
    "one_cycle": scheduled(lambda x: lr_scheduler.OneCycleLR(x, 0.1, total_steps=6)),
    "cyclic_momentum": scheduled(lambda x: lr_scheduler.CyclicLR(x, 0.01, 0.2, 2), torch.optim.SGD, momentum=0.9),
    "warm_up_from_zero": scheduled(lambda x: lr_scheduler.LambdaLR(x, lambda step: step / 4)),
    "plateau": scheduled(lambda x: lr_scheduler.ReduceLROnPlateau(x, patience=0, threshold=0.9)),
    "dampening": scheduled(lambda x: lr_scheduler.StepLR(x, 2), torch.optim.SGD, momentum=0.9, dampening=0.5),
}.items():
    habit(run).__name__ = name


@habit
def a_rate_in_a_tensor(on):
    return scheduled(lambda x: lr_scheduler.StepLR(x, 2), lr=torch.tensor(0.1))(on)


@habit
def turning_momentum_and_decay_on(on):
    model, optimizer, step = start(on, torch.optim.SGD)
    train(step)
    optimizer.param_groups[0].update(momentum=0.9, weight_decay=0.1)
    train(step)
    return model.state_dict(), optimizer.state_dict()["state"]


def resumed(kind, **settings):
    def run(on):
        model, optimizer, step = start(Eager, kind, **settings)
        train(step)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        _, optimizer, step = start(on, kind, model, **settings)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        train(step)
        step.destroy()
        train(step)
        train(Eager.trainer(model, optimizer))
        return model.state_dict(), optimizer.state_dict()["state"]

    run.__name__ = f"from_the_cpu_and_back_with_{kind.__name__}"
    habit(run)


resumed(torch.optim.AdamW)
resumed(torch.optim.SGD, momentum=0.9, nesterov=True)
resumed(torch.optim.RMSprop, momentum=0.5, centered=True, lr=0.01)


@habit
def rewinding_to_a_saved_state(on):
    model, optimizer, step = start(on)
    train(step)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(step)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return train(step), model.state_dict()


@habit
def clearing_and_editing_the_optimizer_s_state(on):
    model, optimizer, step = start(on)
    train(step)
    optimizer.state.clear()
    train(step)
    optimizer.state[model.head.bias]["exp_avg"].zero_()
    return train(step), model.state_dict()


@habit
def a_hook_after_each_step(on):
    model, optimizer, step = start(on)
    optimizer.register_step_post_hook(lambda *_: model.head.weight.data.clamp_(-0.1, 0.1))
    return train(step, 3), model.state_dict()


def edited(edit):
    def run(on):
        model, _, step = start(on)
        infer, state, array = on.runner(model), model.head.state_dict(), model.head.bias.detach().numpy()
        if edit.__code__.co_argcount == 1:
            del state, array
            arguments = (model.head,)
        else:
            arguments = model.head, state, array
        results = [*train(step), infer(batch()[0])]
        edit(*arguments)
        return results, infer(batch()[0]), train(step), model.state_dict()

    return run


for name, edit in {
    "clipping_through_data": lambda head: head.weight.data.clamp_(-0.1, 0.1),
    "assigning_data": lambda head: setattr(head.weight, "data", torch.ones(3, 8)),
    "initialising_again": lambda head: nn.init.constant_(head.weight, 0.5),
    "writing_through_numpy": lambda head: head.bias.detach().numpy().fill(2),
    "writing_to_an_old_state_dict": lambda head, state, array: state["weight"].data.mul_(2),
    "writing_to_an_old_array": lambda head, state, array: array.fill(2),
    "loading_with_assign": lambda head: head.load_state_dict(nn.Linear(8, 3).state_dict(), assign=True),
    "pruning_by_a_hook": lambda head: head.register_forward_hook(lambda module, args, y: y * torch.tensor([1, 0, 1])),
}.items():
    habit(edited(edit)).__name__ = name


@habit
def every_way_of_reading(on):
    model, _, step = start(on)
    weight, state, scripted = model.head.weight, model.state_dict(), torch.jit.script(model.head)
    array = model.hidden.bias.detach().numpy()
    train(step)
    return torch.tensor(weight), state["hidden.weight"].clone(), array.copy(), scripted(torch.ones(8))


@habit
def an_average_of_the_weights(on):
    model, _, step = start(on)
    average = torch.optim.swa_utils.AveragedModel(model)
    run = on.runner(average)
    return [(step(*batch()), average.update_parameters(model), run(batch()[0])) for _ in range(3)]


@habit
def parameters_that_share_memory(on):
    model = layer(lambda self, x: F.mse_loss(self.up(self.down(x)), x), down=nn.Linear(3, 2), up=nn.Linear(2, 3))
    model.up.weight.data = model.down.weight.data.T
    _, _, step = start(on, model=model)
    return [step(X) for _ in range(3)], model.state_dict()


@habit
def attributes_and_nested_settings(on):
    config = dataclasses.make_dataclass("Config", ["shift"])(0)
    model = layer(lambda self, x: x * self.scales[0] + self.config.shift + self.options.bias + getattr(self, "more", 0))
    model.scales, model.config, model.options = [1], config, types.SimpleNamespace(bias=0)
    run = on.runner(model)
    results = [run(X)]
    for owner, name in ((config, "shift"), (model.options, "bias"), (model, "more")):
        setattr(owner, name, 10)
        results.append(run(X))
    model.scales[0] = 2
    return [*results, run(X)]


@habit
def globals_and_closures(on):
    global TEMPERATURE
    shift, TEMPERATURE = 0, 1.0
    run = on.runner(layer(lambda self, x: x / TEMPERATURE + shift))
    results, TEMPERATURE = [run(X)], 2.0
    results.append(run(X))
    shift = 1
    return [*results, run(X)]


@habit
def a_plain_tensor_that_the_host_changes_at_every_step(on):
    model = layer(lambda self, x: x * self.noise, noise=torch.zeros(3))
    run, results = on.runner(model), []
    for index in range(40):
        model.noise = torch.full((3,), float(index)) if index % 2 else model.noise.add_(0.5)
        results.append(run(X))
    return results


@habit
def running_totals(on):
    def forward(self, x):
        self.total = self.total + x
        self.count += 1
        self.mean = 0.5 * self.mean + x
        return self.total / self.count

    model = layer(forward, total=torch.zeros(3), count=torch.tensor(0))
    model.register_buffer("mean", torch.zeros(3))
    run = on.runner(model)
    return [(run(X * index), model.total) for index in range(3)], model.count, model.mean


@habit
def a_hidden_state_that_starts_as_none(on):
    def forward(self, x):
        self.state = self.cell(x, None if self.state is None else self.state.detach())
        return self.state.square().sum()

    model, _, step = start(on, model=layer(forward, cell=nn.GRUCell(3, 2), state=None))
    losses = [step(X) for _ in range(4)]
    model.state = None
    return losses, step(X), model.state.detach()


@habit
def a_counter_that_ends_a_warm_up(on):
    def forward(self, x):
        self.calls += 1
        return x * min(self.calls, 3)

    model = layer(forward, calls=0)
    run = on.runner(model)
    return [run(X) for _ in range(6)], model.calls


@habit
def a_table_that_is_built_at_first_use(on):
    def forward(self, x):
        if len(self.table) < len(x):
            self.table = torch.arange(len(x)) * self.rate
        return x + self.table[: len(x)]

    model = layer(forward, table=torch.empty(0))
    model.register_buffer("rate", torch.tensor(2.0))
    run = on.runner(model)
    return run(X[:2]), run(X[:2]), run(X), run(X[:2]), model.table


@habit
def keeping_activations(on):
    model, features, history = Classifier(), {}, []
    model.hidden.register_forward_hook(lambda module, args, y: features.update(hidden=y.detach()))
    model.head.register_forward_hook(lambda module, args, y: history.append(y.detach()))
    model.dropout.register_forward_hook(lambda module, args, y: setattr(module, "last", y.detach()))
    _, _, step = start(on, model=model)
    return [(step(*batch(seed=seed)), features["hidden"], model.dropout.last) for seed in range(3)], history


@habit
def a_buffer_that_python_reads(on):
    model = layer(lambda self, x: x if self.phase.item() == 0 else -x)
    model.register_buffer("phase", torch.tensor(0))
    run = on.runner(model)
    return run(X), model.phase.fill_(1).clone(), run(X)


@habit
def changing_the_model_s_type(on):
    model = nn.Linear(3, 2)
    run = on.runner(model)
    before = run(X)
    model.bfloat16()
    return before, run(X.bfloat16()).float().round(decimals=1)


@habit
def weight_norm_and_pruning(on):
    from torch.nn.utils import parametrizations, prune

    model = Classifier()
    parametrizations.weight_norm(model.hidden)
    _, _, step = start(on, model=model)
    losses = train(step)
    prune.l1_unstructured(model.head, "weight", 0.5)
    return losses, train(step), model.state_dict()


@habit
def disabling_an_adapter(on):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["hidden"], init_lora_weights=False)
    model = peft.get_peft_model(Classifier(), settings)
    run, x = on.runner(model), batch()[0]
    adapted = run(x)
    with model.disable_adapter():
        plain = run(x)
    assert not torch.allclose(adapted, plain)
    return adapted, plain, run(x)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit")
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_an_executor_gives_what_eager_pytorch_does(habit):
    def result(on):
        torch.manual_seed(0)
        return habit(on)

    torch.testing.assert_close(result(Device), result(Eager), rtol=1e-4, atol=1e-5)
