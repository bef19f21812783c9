"""A checkpoint with extras resumes the whole run: data, schedule and random numbers."""

import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, MultiStepLR, SequentialLR

import popart
import popdist.poptorch
import poprep
import poptorch
from poprep.testing import run_on_ranks
from tests.frontends.poptorch.support import Classifier, assert_same, batch


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x + 0.1 * torch.randn(6), label


def train(folder, stop=None):
    """Two epochs of 4 steps. The program scales each batch by numbers from all three of the host's generators."""
    random.seed(0), np.random.seed(0)
    model, options = Classifier(dropout=0.3), popdist.poptorch.Options().randomSeed(3)
    loader = poptorch.DataLoader(options, Noisy(*batch(32)), 2, shuffle=True, num_workers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = SequentialLR(optimizer, [LinearLR(optimizer, total_iters=2), MultiStepLR(optimizer, [3])], [2])
    executor = poptorch.trainingModel(model, options, optimizer)
    executor.compile(*batch(2 * options.replication_factor))
    extras = {"loader": loader, "scheduler": scheduler, "optimizer": optimizer, "random": poprep.host_random_state}
    manager = poprep.CheckpointManager(folder)
    step, _ = manager.restore(executor, extras=extras) or (0, None)
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        for x, labels in loader:
            executor(x * (random.random() + np.random.rand() + torch.rand(())), labels)
            scheduler.step()
            if (step := step + 1) == stop:
                manager.save(executor, step, extras=extras, wait=False)
                return manager.wait()
    return step, optimizer.param_groups[0]["lr"], model.state_dict()


def on_instances(count, function, *arguments):
    return run_on_ranks(function, count, *arguments, launcher="poprun", replicas=4, timeout=280)


@pytest.mark.slow
def test_a_run_that_stops_within_an_epoch_on_2_instances_goes_on_on_1_and_on_4(tmp_path):
    (unbroken,) = on_instances(1, train, tmp_path / "unbroken")
    assert unbroken[:2] == (8, pytest.approx(0.005))
    on_instances(2, train, tmp_path / "run", 3)
    for count in (1, 4):
        for resumed in on_instances(count, train, tmp_path / "run"):
            assert_same(resumed, unbroken)


def trainer(groups=1):
    model = Classifier()
    parameters = list(model.parameters())
    optimizer = poptorch.optim.AdamW([{"params": parameters[n::groups]} for n in range(groups)], lr=0.1)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    executor.compile(*batch())
    return executor, optimizer


def test_values_come_back_in_their_own_types(tmp_path):
    values = [
        *(Counter({3: 1}), OrderedDict(b=1, a=(2,)), defaultdict(list, a=[1]), deque([1], 3), {2, "a"}, range(1, 9, 2)),
        *(torch.tensor([1.5]).bfloat16(), torch.tensor(7), torch.nn.Parameter(torch.ones(2)), torch.Size([2])),
        *(torch.float16, np.arange(3, dtype=np.int8), np.float32(2), 2**80, float("inf"), 1j, b"x", tmp_path, None),
    ]
    executor, box = trainer()[0], Box()
    for name in ("a.h5", "a.safetensors"):
        poprep.save_checkpoint(executor, tmp_path / name, extras={"box": Box(values)})
        poprep.load_checkpoint(executor, tmp_path / name, extras={"box": box})
        assert [(type(x), repr(x)) for x in box.state if type(x) is not set] == [
            (type(x), repr(x)) for x in values if type(x) is not set
        ]
        assert box.state[4] == {2, "a"}
    with pytest.raises(popart.popart_exception, match="'box': A value of type Point could not be restored"):
        poprep.save_checkpoint(executor, tmp_path / "b.h5", extras={"box": Box(namedtuple("Point", "x")(1))})
    with pytest.raises(popart.popart_exception, match=r"no place for .* the extra 'box'"):
        poprep.save_checkpoint(executor, tmp_path / "b.npz", extras={"box": Box(1)})
    with pytest.raises(TypeError, match="rather than its state"):
        poprep.save_checkpoint(executor, tmp_path / "b.h5", extras={"box": {"epoch": 1}})


@pytest.mark.parametrize("name", ["optimizer", "scheduler"])
def test_the_learning_rate_comes_back_and_the_moments_are_stored_once(tmp_path, name):
    runs = []
    for _ in range(2):
        executor, optimizer = trainer()
        runs.append((executor, {"optimizer": optimizer, "scheduler": ExponentialLR(optimizer, 0.5)}))
    (first, saved), (second, loaded) = runs
    first(*batch()), saved["scheduler"].step()
    poprep.save_checkpoint(first, tmp_path / "a.h5", extras={name: saved[name]})
    poprep.load_checkpoint(second, tmp_path / "a.h5", extras={name: loaded[name]})
    assert loaded["optimizer"].param_groups[0]["lr"] == 0.05
    first(*batch()), second(*batch())
    assert_same(second.state_dict(), first.state_dict())
    with poprep.read_checkpoint(tmp_path / "a.h5") as file:
        assert not file.extras.arrays


def test_a_setting_that_cannot_be_stored_stops_only_a_save_that_asks_for_it(tmp_path):
    executor, optimizer = trainer()
    optimizer.param_groups[0]["policy"] = Box()
    with pytest.warns(UserWarning, match="leaves out one state. In the state of the optimizer: A value of type Box"):
        poprep.save_checkpoint(executor, tmp_path / "a.h5")
    assert "Accl1___head.bias" in poprep.read_checkpoint(tmp_path / "a.h5")
    with pytest.raises(popart.popart_exception, match="type Box"):
        poprep.save_checkpoint(executor, tmp_path / "a.h5", extras={"optimizer": optimizer})


def test_a_load_that_fails_changes_nothing(tmp_path):
    def loader(size):
        return poptorch.DataLoader(poptorch.Options(), range(16), size)

    first, data = trainer()[0], loader(2)
    first(*batch()), next(iter(data))
    poprep.save_checkpoint(first, path := tmp_path / "a.h5", extras={"box": Box(1), "data": data})
    (second, grouped), box = trainer(groups=2), Box(0)
    for more, error, message in [
        ({"data": loader(4)}, poptorch.Error, "cannot go on"),
        ({"other": Box()}, popart.popart_exception, "no state of 'other'"),
        ({"optimizer": grouped}, popart.popart_exception, r"groups of \[4\] parameters, but this one has \[2, 2\]"),
    ]:
        with pytest.raises(error, match=message):
            poprep.load_checkpoint(second, path, extras={"box": box, **more})
        assert box.state == 0
        assert_same(second.state_dict(), Classifier().state_dict())
    with pytest.warns(UserWarning, match="no state of 'other'"):
        poprep.load_checkpoint(second, path, strict=False, extras={"box": box, "other": Box()})
    assert box.state == 1


def evaluate_alone():
    """The first instance evaluates between two steps, with options that leave the job."""
    model, options = Classifier(), popdist.poptorch.Options()
    executor = poptorch.trainingModel(model, options)
    executor(*batch(4))
    if poprep.rank() == 0:
        own, x = poptorch.Options().replicationFactor(2), batch(7)[0]
        own.Distributed.disable()
        evaluator = poptorch.inferenceModel(model, own)
        total = torch.cat([evaluator(part)[mask] for part, mask in poptorch.DataLoader(own, x, 2, pad_last=True)])
        torch.testing.assert_close(total, model(x))
    executor(*batch(4))
    return model.state_dict()


@pytest.mark.slow
def test_one_instance_evaluates_alone():
    assert_same(*on_instances(2, evaluate_alone))
