"""Checkpoints hold a model's own `state_dict`, and state goes to plain PyTorch and back."""

import argparse
import json
import os
import pickle
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import popart
import poprep
import poptorch
from poprep.cli import main
from poprep.testing import run_on_ranks
from tests.frontends.poptorch.support import Classifier, assert_same, batch, replicated, step_in_pytorch
from tests.sources import ROOT

IDS = torch.arange(8)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Awkward(nn.Module):
    """Tied, unused and 64-bit tensors, state that is no tensor, and buffers that are not persistent."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9, bias=False)
        self.head.weight, self.unused, self.seed = self.embedding.weight, nn.Linear(2, 2).double(), seed
        self.register_buffer("phases", torch.randn(2, dtype=torch.complex64))
        self.register_buffer("scale", torch.ones(4), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, ids):
        self.calls += 1
        return F.cross_entropy(self.head(self.norm(self.embedding(ids)) * self.scale * self.calls), ids)

    def get_extra_state(self):
        return {"seed": self.seed}

    def set_extra_state(self, state):
        self.seed = state["seed"]


def trainer(model, *inputs, options=None, optimizer=None):
    executor = poptorch.trainingModel(model, options, optimizer or torch.optim.AdamW(model.parameters(), lr=0.05))
    executor.compile(*inputs)
    return executor


def assert_equal_states(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_holds_exactly_the_state_dict():
    first = trainer(Awkward(), IDS)
    first(IDS)
    poprep.save_checkpoint(first, "a.h5")
    with poprep.read_checkpoint("a.h5") as file:
        weights = {name: torch.tensor(file[name]) for name, x in file.listed.items() if x.role == "weight"}
        assert "scale" not in file and "variables/head.weight" not in file.container.datasets
    torch.testing.assert_close(weights | {"_extra_state": {"seed": 0}}, dict(first.state_dict()), rtol=0, atol=0)

    poprep.load_checkpoint(plain := Awkward(1), "a.h5")
    assert_equal_states(plain, first)
    assert main(["convert", "a.h5", "a.pt"]) == 0
    (plain := Awkward(1)).load_state_dict(torch.load("a.pt")["model"])
    assert_equal_states(plain, first)

    poprep.load_checkpoint(second := trainer(Awkward(1), IDS), "a.h5")
    assert_same(second(IDS), first(IDS))
    assert_equal_states(second, first)


def two_replicas():
    options = replicated(2)
    options.broadcastBuffers(False)
    return options


def save_in_the_background(path):
    executor = trainer(Awkward(), IDS, options=two_replicas())
    executor(IDS)
    poprep.save_checkpoint(executor, path, wait=False).wait()
    return executor(IDS), executor.state_dict()


@pytest.mark.slow
def test_ranks_write_their_own_parts_of_a_state_dict(tmp_path):
    loss, state = run_on_ranks(save_in_the_background, 2, tmp_path / "a.h5", timeout=280)[0]
    poprep.load_checkpoint(executor := trainer(Awkward(1), IDS, options=two_replicas()), "a.h5")
    assert_same((executor(IDS), executor.state_dict()), (loss, state))
    with pytest.warns(UserWarning, match=r"'norm\.running_mean'.* for each of 2 replicas"):
        poprep.load_checkpoint(plain := Awkward(1), "a.h5")
    assert plain.norm.num_batches_tracked == 1


def test_a_file_that_has_only_the_program_s_variables_still_resumes(monkeypatch):
    """Earlier releases wrote those: a 32-bit counter, buffers that are not persistent, no tied or unused tensors."""
    first, second = trainer(Awkward(), IDS), trainer(Awkward(), IDS)
    first(IDS)
    with monkeypatch.context() as patch:
        patch.delattr(type(first), "__poprep_model__")
        poprep.save_checkpoint(first, "a.h5")
    assert poprep.read_checkpoint("a.h5")["norm.num_batches_tracked"].dtype == np.int32
    for target in (second, plain := Awkward()):
        poprep.load_checkpoint(target, "a.h5")
    assert_equal_states(plain, first)
    assert_same(second(IDS), first(IDS))


def test_a_kept_file_with_extras_resumes():
    model, counts = Awkward(1), nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    executor = trainer(model, IDS, optimizer=optimizer)
    extras = {"optimizer": optimizer, "scheduler": scheduler, "counts": counts, "random": poprep.host_random_state}
    with torch.random.fork_rng():
        poprep.load_checkpoint(executor, ROOT / "tests/poprep/checkpoints/files/checkpoint-v2-extras.h5", extras=extras)
        assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(5)))
    assert (scheduler.milestones, optimizer.param_groups[0]["lr"], counts.bias.item()) == ({1: 1}, 0.025, 7)
    assert (model.seed, model.norm.num_batches_tracked.item()) == (0, 1)
    assert executor(IDS).item() == pytest.approx(0.533656, rel=1e-5)


def test_ties_in_other_libraries_files():
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
        model[2].weight = model[0].weight
        model.register_buffer("positions", torch.arange(2), persistent=False)
        return model

    (executor := poptorch.inferenceModel(tied(0)))(x := torch.randn(2, 4))
    poprep.load_checkpoint(executor, tied(1).state_dict() | {"positions": torch.arange(5)})
    torch.testing.assert_close(executor(x), tied(1)(x))
    with pytest.raises(popart.popart_exception, match=r"'2.weight' differs from '0.weight'"):
        poprep.load_checkpoint(executor, tied(0).state_dict() | {"2.weight": torch.ones(4, 4)})

    poprep.save_checkpoint(executor, "a.safetensors")
    safetensors.torch.load_model(plain := tied(2), "a.safetensors")
    assert_equal_states(plain, tied(1))
    assert set(poprep.read_checkpoint("a.safetensors")) == set(plain.state_dict())
    safetensors.torch.save_model(tied(3), "b.safetensors")
    poprep.load_checkpoint(executor, "b.safetensors")
    assert_equal_states(executor, tied(3))


def test_only_saves_a_part_that_resumes():
    def adapting():
        model = Classifier(dropout=0.5)
        model.hidden.requires_grad_(False)
        return trainer(model, *batch(), optimizer=torch.optim.Adam(model.head.parameters()))

    first, second, plain, manager = adapting(), adapting(), Classifier(), poprep.CheckpointManager("run")
    first(*batch())
    manager.save(first, 1, only=["head.*"])
    assert [name for name in poprep.read_checkpoint("run") if "hidden" in name or name == "head.bias"] == ["head.bias"]
    assert manager.restore(second) == manager.restore(plain) == (1, None)
    assert_equal_states(plain, first)
    assert_same([second(*batch()), second(*batch())], [first(*batch()), first(*batch())])
    with pytest.raises(popart.popart_exception, match=r"'tail\.\*', which matches no tensor"):
        manager.save(first, 2, only=["head.*", "tail.*"])


OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.05),
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "RMSprop": lambda groups: torch.optim.RMSprop(groups, lr=0.01, momentum=0.5, centered=True),
}


def run_of(name):
    """The optimizer has its parameters in another order than the model."""
    model = Classifier()
    groups = [{"params": [model.head.bias, model.hidden.bias], "weight_decay": 0}]
    return model, OPTIMIZERS[name]([*groups, {"params": [model.head.weight, model.hidden.weight]}])


def steps_in_pytorch(model, optimizer, steps):
    for step in steps:
        step_in_pytorch(model, optimizer, batch(16, step))
        optimizer.param_groups[0]["lr"] *= 0.8


@pytest.mark.parametrize(("name", "file"), [("AdamW", "in.pt"), ("SGD", "in.h5"), ("RMSprop", "in.safetensors")])
def test_an_optimizer_goes_from_pytorch_to_8_replicas_and_back(name, file):
    unbroken, optimizer = run_of(name)
    steps_in_pytorch(unbroken, optimizer, range(3))
    torch.save({"model": unbroken.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}, "in.pt")
    steps_in_pytorch(unbroken, optimizer, range(3, 9))
    assert file == "in.pt" or main(["convert", "in.pt", file]) == 0

    model, optimizer = run_of(name)
    executor = trainer(model, *batch(16), options=replicated(8), optimizer=optimizer)
    assert poprep.load_checkpoint(executor, file, extras={"optimizer": optimizer}) == {"epoch": 3}
    for step in range(3, 6):
        executor(*batch(16, step))
        optimizer.param_groups[0]["lr"] *= 0.8
    poprep.CheckpointManager("run").save(executor, 6)
    assert main(["convert", "run", "out.pt"]) == 0

    saved, by_pytorch, by_poprep = torch.load("out.pt"), run_of(name), run_of(name)
    assert list(saved) == ["model", "optimizer"]
    by_pytorch[0].load_state_dict(saved["model"]), by_pytorch[1].load_state_dict(saved["optimizer"])
    poprep.load_checkpoint(by_poprep[0], "run", extras={"optimizer": by_poprep[1]})
    for model, optimizer in (by_pytorch, by_poprep):
        steps_in_pytorch(model, optimizer, range(6, 9))
        torch.testing.assert_close(model.state_dict(), unbroken.state_dict())


def test_another_kind_of_optimizer_is_refused():
    steps_in_pytorch(*(run := run_of("SGD")), [0])
    torch.save({"model": run[0].state_dict(), "optimizer": run[1].state_dict()}, "a.pt")
    model, optimizer = run_of("AdamW")
    executor = trainer(model, *batch(), optimizer=optimizer)
    with pytest.raises(popart.popart_exception, match=r"keeps \['momentum_buffer'\], but this one keeps"):
        poprep.load_checkpoint(executor, "a.pt")
    assert_equal_states(model, Classifier())
    poprep.load_checkpoint(executor, "a.pt", only="weights")
    assert_equal_states(model, run[0])


def save_distributed(state, path):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path)


def save_shards(state, path):
    os.mkdir(path)
    files = {name: f"pytorch_model-0000{n}-of-00004.bin" for n, name in enumerate(state, 1)}
    for name, file in files.items():
        torch.save({name: state[name]}, f"{path}/{file}")
    with open(f"{path}/pytorch_model.bin.index.json", "w") as index:
        json.dump({"weight_map": files}, index)


SAVERS = {
    "bare": lambda model, optimizer: torch.save(model, "saved"),
    "legacy": lambda model, optimizer: torch.save(model, "saved", _use_new_zipfile_serialization=False),
    "shards": lambda model, optimizer: save_shards(model, "saved"),
    "tutorial": lambda model, optimizer: torch.save(
        {"model_state_dict": model, "optimizer_state_dict": optimizer, "best": np.float64(1), "rng": np.arange(2)},
        "saved",
    ),
    "lightning": lambda model, optimizer: torch.save(
        {"state_dict": model, "optimizer_states": [optimizer], "hyper_parameters": argparse.Namespace(a=1)}, "saved"
    ),
    "distributed": lambda model, optimizer: save_distributed({"app": {"model": model, "optim": optimizer}}, "saved"),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_pytorch_s_files_are_read_by_their_contents(kind):
    steps_in_pytorch(*(saved := run_of("AdamW")), [0])
    SAVERS[kind](saved[0].state_dict(), saved[1].state_dict())
    assert [main(words.split()) for words in ("inspect saved", "verify saved", "convert saved a.h5")] == [0, 0, 0]
    assert main(["diff", "saved", "a.h5"]) == 0
    for source in ("saved", "a.h5"):
        model, optimizer = run_of("AdamW")
        extras = {} if kind in ("bare", "legacy", "shards") else {"optimizer": optimizer}
        poprep.load_checkpoint(model, source, extras=extras)
        assert_equal_states(model, saved[0])
        assert_same(optimizer.state_dict()["state"], saved[1].state_dict()["state"] if extras else {})


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_files_that_need_pickle_are_named_and_not_run():
    torch.save(nn.Linear(1, 1), "module.pt")
    torch.save({"w": torch.ones(1), "x": MakesFolder()}, "code.pt")
    save_distributed({"w": torch.ones(1), "x": MakesFolder()}, "value")
    os.mkdir("listing")
    with open("listing/.metadata", "wb") as file:
        pickle.dump(MakesFolder(), file)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save("script.pt")
    causes = {"module.pt": "linear.Linear", "script.pt": "TorchScript"}
    for name, cause in (causes | dict.fromkeys(["code.pt", "value", "listing"], "mkdir")).items():
        with pytest.raises(popart.popart_exception, match=cause) as caught:
            poprep.read_checkpoint(name)
        assert not isinstance(caught.value, poprep.DamagedFileError)
    assert not os.path.exists("ran")


def test_damage_to_a_pytorch_file_is_found(tmp_path):
    torch.save({"w": torch.ones(1000)}, path := tmp_path / "a.pt")
    whole = path.read_bytes()
    for data in (whole[:-100], whole.replace(np.float32(1).tobytes(), bytes(4), 1)):
        path.write_bytes(data)
        with pytest.raises(poprep.DamagedFileError):
            poprep.read_checkpoint(path)
