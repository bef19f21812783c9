"""Reports on PyTorch models whose weights are never held."""

import json
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import poprep
import poptorch
from poprep.cli import main


class Tied(nn.Module):
    """It has each kind of tensor that the meta device leaves without values."""

    def __init__(self, width=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(2 * width, width), nn.Linear(width, 2 * width)
        self.head.weight = self.embed.weight
        self.norm, self.convolve = nn.BatchNorm1d(width), nn.Conv1d(width, width, 1)
        self.register_buffer("positions", torch.arange(4))

    def forward(self, tokens):
        x = self.embed(tokens + self.positions) + torch.arange(4, device=self.embed.weight.device)[:, None]
        x = self.norm(self.convolve(x.mT)).mT @ self.convolve.weight[..., 0].T
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Deep(nn.Module):
    def __init__(self, width, inner, layers=4, reentrant=None):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)) for _ in range(layers))
        self.first, self.blocks, self.reentrant = nn.Linear(width, width), nn.ModuleList(blocks), reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return nn.functional.mse_loss(x, torch.zeros_like(x))


def compiled(model, x, options=None):
    step = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))
    step.compile(x)
    return step


def planned(make, shape, options=None):
    with poprep.without_weights(), torch.device("meta"):
        return poprep.report(compiled(make(), torch.empty(shape), options))


def test_a_model_on_the_meta_device_reports_as_the_real_one_does():
    tokens = torch.zeros(2, 4, dtype=torch.int64)
    expected = poprep.report(compiled(Tied(), tokens)).to_dict()
    with poprep.without_weights():
        with torch.device("meta"):
            model = Tied()
            inside = compiled(Tied(), tokens.to("meta"))
        outside = compiled(model, tokens)
    assert poprep.report(inside).to_dict() == poprep.report(outside).to_dict() == expected
    assert model.embed.weight.is_meta


def test_a_plain_tensor_on_the_meta_device_is_counted():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = torch.ones(2**20, 2**10, device="meta").tril()

        def forward(self, x):
            return self.mask[:, :] @ x

    with poprep.without_weights():
        (executor := poptorch.inferenceModel(Masked())).compile(torch.ones(2**10))
    assert poprep.report(executor).variable_bytes == 2**32


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.Adam,
        lambda weights: poptorch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.1, use_combined_accum=True),
    ],
    ids=["from zero", "from the weight"],
)
def test_an_optimizer_s_state_is_not_held_either(optimizer):
    with poprep.without_weights(), torch.device("meta"):
        model = Deep(2**20, 1, 0)
        (step := poptorch.trainingModel(model, optimizer=optimizer(model.parameters()))).compile(torch.ones(1, 2**20))
    report = poprep.report(step)
    assert report.variable_bytes + report.remote_bytes >= 2 * 2**42


def test_a_value_that_the_meta_device_has_lost_is_never_taken_for_zero():
    class Counted(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor(3, device="meta"))

        def forward(self, x):
            return x.repeat(int(self.count))

    with poprep.without_weights(), pytest.raises(poptorch.Error, match="needs a tensor's value"):
        poptorch.inferenceModel(Counted()).compile(torch.ones(2))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_plan_neither_runs_nor_saves(device, tmp_path):
    x = torch.ones(2, 4)
    with poprep.without_weights():
        step = compiled(Deep(4, 4, 1).to(device), x)
        with pytest.raises(poptorch.Error, match=r"Cannot run .*without_weights"):
            step(x)
    with pytest.raises(poptorch.Error, match="Cannot save"):
        step.save(tmp_path / "a.popef")
    with pytest.raises(Exception, match="no memory yet" if device == "meta" else "Cannot save"):
        poprep.save_checkpoint(step, tmp_path / "checkpoint")
    assert not list(tmp_path.iterdir())


def test_the_meta_device_outside_the_block_is_pointed_to_it():
    with pytest.raises(poptorch.Error, match=r"meta device.*without_weights"):
        compiled(Deep(4, 4, 1).to("meta"), torch.ones(2, 4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_s_checkpoints_count_as_recomputation(reentrant):
    rows, width, inner, layers = 1024, 8, 256, 8
    plain, again = (planned(lambda r=r: Deep(width, inner, layers, r), (rows, width)) for r in (None, reentrant))
    hidden = rows * inner * 4
    assert plain.peak_bytes[0] > 2 * layers * hidden > 4 * again.peak_bytes[0] > 8 * hidden
    # No gradient needs a block's result, so only its first product runs again.
    assert 1 <= (again.flops[0] - plain.flops[0]) / (layers * 2 * rows * width * inner) < 2


def test_a_pipeline_stashes_no_gradient_of_a_tied_weight():
    """The head's part of it exists two stages before the embedding's."""
    model, options = Tied(), poptorch.Options().broadcastBuffers(False)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.Training.gradientAccumulation(5)
    for name, ipu in (("embed", 0), ("norm", 1), ("head", 0)):
        poptorch.BeginBlock(getattr(model, name), name, ipu_id=ipu)
    model.convolve.requires_grad_(False)
    report = poprep.report(compiled(model, torch.zeros(5, 4, dtype=torch.int64), options))
    assert report.stashes and "float32[32, 16]" not in [stash["type"] for stash in report.stashes]


def test_layers_share_their_causal_mask():
    class Attending(nn.Module):
        def forward(self, x):
            for _ in range(3):
                x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            return x

    (executor := poptorch.inferenceModel(Attending())).compile(torch.ones(1, 64, 2))
    assert poprep.report(executor).ipus[0]["peak_by_kind"]["constant"] == 64 * 64


def test_advice_is_code_that_makes_a_job_of_128_ipus_fit():
    def report(code=""):
        options = poptorch.Options().replicationFactor(128)
        options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(True))
        exec(code, {"options": options, "poptorch": poptorch})
        return planned(lambda: Deep(1024, 2**15, 1), (128, 1024), options)

    before = report()
    advice = {entry["action"]: entry for entry in before.advice}
    assert not before.fits and advice["shard"]["option"] in str(before)
    assert report(advice["shard"]["option"]).variable_bytes < before.variable_bytes / 2
    assert report(advice["off_chip"]["option"]).fits


def test_a_saved_executable_keeps_its_front_end_s_names(tmp_path, capsys):
    step = compiled(Deep(4, 4, 0), torch.ones(2**16, 4))
    step.save(tmp_path / "a.popef")
    assert main(["report", "--json", str(tmp_path / "a.popef")]) == 0
    assert [entry["option"] for entry in json.loads(capsys.readouterr().out)["advice"]] == ["model.half()"]


PROGRAM = """
import copy, psutil, torch, poptorch
from safetensors.torch import save_file

layer = torch.nn.Linear(2**18, 2**18, bias=False)
layer.weight.data.normal_()
model = torch.nn.Sequential(layer, copy.deepcopy(layer), layer).half().to("cpu")
model.append(torch.nn.Linear(2**18, 2**12, bias=False, device="meta").half().to_empty(device="cpu"))
model[-1].reset_parameters()
assert model[0].weight[0, 0].item() == 0 and psutil.Process().memory_info().rss < 2**30
torch.save({"model": model.state_dict()}, "weights.pt")
save_file(model[1].state_dict(), "weights.safetensors")
torch.save(torch.arange(5000), "data.pt")
poptorch.inferenceModel(model)(torch.ones(1, 2**18).half())
"""


@pytest.mark.slow
def test_the_command_holds_no_weights_and_saves_none(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.pt").write_text("trained")
    assert main(["report", "--json", "--", sys.executable, "-c", PROGRAM]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["variable_bytes"] == 2 * 2**37 + 2**31
    assert "'weights.pt' is not written" in printed.err
    assert (tmp_path / "weights.pt").read_text() == "trained" and not (tmp_path / "weights.safetensors").exists()
    assert torch.equal(torch.load("data.pt"), torch.arange(5000))
