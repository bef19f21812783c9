"""When an executor compiles again, refuses, or keeps to what an IPU would do."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import poptorch
from tests.frontends.poptorch.support import Classifier, Function, assert_same, batch, replicated


@pytest.fixture
def recordings():
    """A list that gets an item for each recording."""
    seen = []
    with poptorch.registerPreCompileHook(lambda: seen.append(1)):
        yield seen


def weights(model):
    return {name: x.clone() for name, x in model.state_dict().items()}


def test_only_a_change_to_what_forward_reads_records_again(recordings):
    model = Classifier(0.1)
    model.norm, model.log = nn.SyncBatchNorm(3), []
    model.head.register_forward_hook(lambda module, args, y: model.norm(y))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    executor = poptorch.trainingModel(model, replicated(2), optimizer)
    for model.epoch in range(3):
        optimizer.param_groups[0]["lr"] /= 2
        model.log.append(executor(*batch()))
        model.head.bias.data.zero_()
    assert len(recordings) == 1
    for model.dropout.p in (0.2, 0.1, 0.2):
        executor(*batch())
    assert len(recordings) == 2


def test_compiling_without_end_is_an_error_that_names_the_cause():
    model = nn.LeakyReLU()
    executor = poptorch.inferenceModel(nn.Sequential(model))
    with pytest.raises(poptorch.Error, match=r"keeps changing: model\.0\.negative_slope\."):
        for model.negative_slope in range(100):
            executor(torch.ones(1))
    assert model.negative_slope > 30


def test_a_training_executor_never_updates_by_surprise():
    model, (x, labels) = Classifier(0.5), batch()
    executor = poptorch.trainingModel(model, replicated(2, accumulation=2))
    executor(x, labels)
    before = weights(model)
    model.eval()
    with pytest.raises(poptorch.Error, match="may be meant to validate or to train"):
        executor(x, labels)
    losses = executor.eval()(x, labels)
    torch.testing.assert_close(losses, torch.stack([model(*part) for part in zip(x.chunk(4), labels.chunk(4))]))
    assert_same(weights(model), before)
    executor.train()(x, labels)
    assert not torch.equal(model.head.bias, before["head.bias"])


def test_a_model_without_a_loss_in_eval_mode_goes_on_as_on_an_ipu():
    class Tutorial(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (y, nn.functional.mse_loss(y, x)) if self.training else y

    model, x = Tutorial(2, 2), torch.ones(3, 2)
    executor = poptorch.trainingModel(model)
    first = executor(x)[1]
    model.eval()
    assert first > executor(x)[1] > executor(x)[1]
    assert not model.training


def test_two_executors_of_one_model_keep_their_own_modes():
    model, (x, labels) = Classifier(0.5), batch()
    training = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0))
    inference = poptorch.inferenceModel(model.eval())
    assert training(x, labels) != training(x, labels)
    model.train()
    assert training(x, labels) != training(x, labels)
    assert_same(inference(x), inference(x))
    assert not torch.equal(inference.train()(x), inference(x))


def test_another_program_goes_on_with_the_same_bits():
    def run(detour):
        model = Classifier(0.5)
        model.hidden = nn.Sequential(model.hidden, nn.BatchNorm1d(8))
        executor = poptorch.trainingModel(model, replicated(2).randomSeed(0), torch.optim.Adam(model.parameters()))
        executor(*batch())
        if detour:
            executor.eval()(*batch(4))
            executor.train().compile(*batch(16))
        executor(*batch())
        return executor.eval()(*batch()), weights(model)

    assert_same(run(True), run(False))


def test_manual_seed_repeats_the_random_numbers():
    def draws(executor):
        torch.manual_seed(1)
        return torch.stack([executor(torch.ones(64)) for _ in range(2)])

    executor = poptorch.inferenceModel(nn.Dropout())
    first = draws(executor)
    assert not torch.equal(*first)
    assert_same([draws(executor), draws(poptorch.inferenceModel(nn.Dropout()))], [first, first])


def test_a_plain_tensor_lasts_across_device_iterations():
    def forward(x):
        model.total = model.total + x
        return model.total

    model = Function(forward)
    model.total = torch.zeros(1)
    executor = poptorch.inferenceModel(model, replicated(iterations=3))
    assert [executor(torch.ones(3)).tolist() for _ in range(2)] == [[1, 2, 3], [4, 5, 6]]
    model.total = None
    model.function = lambda x: setattr(model, "total", x if model.total is None else model.total + x) or x
    with pytest.raises(poptorch.Error, match=r"reads model\.total and leaves a result there"):
        executor(torch.ones(3))


def test_shared_memory_that_would_change_within_a_call_is_refused():
    model = Function(lambda a, b, x: poptorch.identity_loss(a * b * x, "sum"), torch.ones(1), torch.ones(1))
    model.weights[1].data = model.weights[0].data
    with pytest.raises(poptorch.Error, match=r"shares its memory with 'weights\.\d'"):
        poptorch.trainingModel(model, replicated(iterations=2))(torch.ones(2))


def test_copying_to_the_device_undoes_steps_only_if_the_model_was_never_read():
    model = Classifier()
    executor = poptorch.trainingModel(model)
    executor(*batch())
    executor.copyWeightsToDevice()
    assert_same(weights(model), weights(Classifier()))
    executor(*batch())
    trained = weights(model)
    executor.copyWeightsToDevice()
    assert_same(weights(model), trained)


def test_inference_waits_for_a_copy_after_steps_on_the_cpu():
    model, (x, labels) = Classifier(), batch()
    executor = poptorch.inferenceModel(model)
    before = executor(x)
    model(x, labels).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_same(executor(x), before)
    executor.copyWeightsToDevice()
    torch.testing.assert_close(executor(x), model(x))
    model.head.bias.data.zero_()
    torch.testing.assert_close(executor(x), model(x))


def test_only_updatable_buffers_are_sent_if_some_are_named():
    model = Function(lambda x: x + model.a + model.b)
    model.a, model.b = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.zeros(1))
    executor = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["a"]))
    executor(torch.zeros(1))
    model.a.fill_(1), model.b.fill_(10)
    assert executor(torch.zeros(1)) == 1
    executor.copyWeightsToDevice()
    assert executor(torch.zeros(1)) == 11


def test_buffers_stay_unsent_after_a_refused_copy():
    model = Function(lambda x: x + model.a)
    model.a = nn.Buffer(torch.zeros(1))
    executor = poptorch.inferenceModel(model)
    executor(torch.zeros(1))
    model.a.fill_(1)
    with pytest.raises(poptorch.Error, match="updatableNamedBuffers"):
        executor.copyNamedBuffersToDevice()
    assert executor(torch.zeros(1)) == 0


def test_a_counter_without_arguments_counts_and_is_fetched_on_request():
    model = Function(lambda: model.count.add_(1))
    model.count = torch.zeros(1)
    executor = poptorch.inferenceModel(model)
    assert [executor().item() for _ in range(3)] == [1, 2, 3]
    assert model.count == 1
    executor.copyWeightsToHost()
    assert model.count == 3


def test_eval_right_after_making_an_inference_executor_is_meant_for_that_one():
    model = Classifier()
    training, inference = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    inference.model.eval()
    training(*batch())
    assert not torch.equal(model.head.weight, Classifier().head.weight)
    model.train()
    training(*batch())
    model.eval()
    with pytest.raises(poptorch.Error, match="switched to eval mode"):
        training(*batch())


def test_a_hook_that_forward_registers_is_recorded_once():
    class Hooking(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Identity()

        def forward(self, x):
            self.layer.register_forward_hook(lambda module, args, y: 2 * y)
            return self.layer(x)

    executor = poptorch.inferenceModel(model := Hooking())
    assert [executor(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert len(model.layer._forward_hooks) == 1
    model.layer.register_forward_hook(lambda module, args, y: y * 0)
    assert executor(torch.ones(1)).item() == 0


@pytest.mark.parametrize("base", [dict, OrderedDict])
def test_a_dict_that_makes_its_items_on_reading_is_left_alone(base, recordings):
    """Hugging Face's table of activations stores classes, and returns a new layer for each lookup."""

    class Factories(base):
        def __getitem__(self, name):
            return super().__getitem__(name)()

        def __iter__(self):  # Without it, `dict()` copies a plain dict's subclass without calling `__getitem__`.
            return super().__iter__()

    layers = Factories(relu=nn.ReLU)
    executor = poptorch.inferenceModel(Function(lambda x: layers["relu"](x)))
    assert [executor(torch.tensor([-1.0, 2.0])).tolist() for _ in range(2)] == [[0, 2], [0, 2]]
    assert list(layers.values()) == [nn.ReLU]
    assert len(recordings) == 1


def test_a_list_that_makes_its_items_on_reading_is_left_alone():
    class Doubling(list):
        def __iter__(self):
            return (2 * x for x in super().__iter__())

    terms = Doubling([1.5])
    executor = poptorch.inferenceModel(Function(lambda x: x + sum(terms)))
    assert [executor(torch.zeros(1)).item() for _ in range(2)] == [3, 3]
    assert terms == [1.5]


def swap_hooks(model):
    model.first._forward_hooks.move_to_end(next(iter(model.first._forward_hooks)))


LATE_CHANGES = {
    "an attribute": lambda model: setattr(model.second, "shift", 5.0),
    "an attribute of the class": lambda model: setattr(type(model.first), "scale", 5.0),
    "an attribute that hides the class's": lambda model: setattr(model.first, "scale", 5.0),
    "all attributes at once": lambda model: setattr(model.first, "__dict__", vars(model.first) | {"shift": 5.0}),
    "the class": lambda model: setattr(model.first, "__class__", type("Other", (type(model.first),), {"scale": 5.0})),
    "a part": lambda model: setattr(model, "second", torch.nn.Tanh()),
    "a new hook": lambda model: model.second.register_forward_hook(lambda part, inputs, y: -y),
    "the order of hooks": swap_hooks,
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_change_is_seen_after_many_calls_without_one(name):
    class Affine(torch.nn.Module):
        scale = 2.0

        def __init__(self):
            super().__init__()
            self.shift = 1.0

        def forward(self, x):
            return x * self.scale + self.shift

    model, x = torch.nn.Sequential(OrderedDict(first=Affine(), second=Affine())), torch.ones(2)
    model.first.register_forward_hook(lambda part, inputs, y: y + 1)
    model.first.register_forward_hook(lambda part, inputs, y: y * 3)
    executor = poptorch.inferenceModel(model)
    before = [executor(x) for _ in range(4)][-1]
    LATE_CHANGES[name](model)
    assert torch.equal(executor(x), model(x)) and not torch.equal(before, model(x))
