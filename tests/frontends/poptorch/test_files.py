"""Saved executables. Those in `files` were written by the release of their version, and are never written again."""

import pickletools
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
import torch
from torch import nn

import poprep
import poptorch
from poprep.session.executable_file import read_executable
from tests.frontends.poptorch import kept_model
from tests.frontends.poptorch.support import assert_same

FILES = Path(__file__).with_name("files")
versions = pytest.mark.parametrize("version", [1, 2])


@versions
def test_a_kept_training_executor_goes_on_as_it_would_have(version):
    executor = poptorch.load(FILES / f"training-v{version}.poptorch")
    losses = [executor(kept_model.batch(), scale=2)["loss"].tolist() for _ in range(2)]
    assert poprep.executable_info(executor).deserialized
    assert losses == [pytest.approx([0.18107527, 0.89424068], 1e-4), pytest.approx([0.54168022, 0.27557924], 1e-4)]
    assert executor.gain.flatten().tolist() == pytest.approx([0.82611877, 1.81015706], 1e-4)
    assert executor.getAnchoredTensor("bias").shape == (12,)


@versions
def test_a_kept_program_serves_a_model_of_one_s_own(version):
    executor = kept_model.executor(training=False)
    executor.loadExecutable(FILES / f"inference-v{version}.poptorch")
    result = executor(kept_model.batch())
    assert poprep.executable_info(executor).deserialized
    assert result["loss"].tolist() == pytest.approx([0.86522919, 1.21336722], 1e-5)
    assert_same(result["logits"][1:], (torch.ones(2), result["logits"][0]))


def test_loading_records_nothing_and_names_no_private_class_of_the_options(tmp_path, monkeypatch):
    executor = kept_model.executor(training=True)
    executor(kept_model.batch())
    executor.save(path := tmp_path / "a.poptorch")
    expected = executor(kept_model.batch())
    monkeypatch.setattr(kept_model.Kept, "forward", lambda self, batch, scale=1: 1 / 0)
    loaded = poptorch.load(path)
    assert_same(loaded(kept_model.batch()), expected)
    assert repr(loaded.options) == repr(executor.options)
    archive = zipfile.ZipFile(BytesIO(read_executable(path).variables["poptorch.objects"].tobytes()))
    names = {str(x) for op, x, _ in pickletools.genops(archive.read("archive/data.pkl")) if op.name == "GLOBAL"}
    ours = {name for name in names if name.startswith(("poptorch", "poprep"))}
    assert ours == {"poptorch.optim AdamW", "poptorch.optim VariableAttributes", "poptorch._blocks _BeginBlock"}


def test_a_loaded_program_gives_way_when_the_model_changes(tmp_path):
    poptorch.inferenceModel(nn.Sequential(nn.LeakyReLU(0.5))).compileAndExport(tmp_path / "a", x := -torch.ones(1))
    loaded = poptorch.load(tmp_path / "a")
    assert loaded(x) == -0.5
    loaded.model[0].negative_slope = 2
    assert loaded(x) == -2
    for other, cause in ((nn.LeakyReLU(0.1), "model.0.negative_slope"), (nn.ReLU(), "the class of model.0")):
        with pytest.raises(poptorch.Error, match=f"another model. These differ: {cause}"):
            poptorch.inferenceModel(nn.Sequential(other)).loadExecutable(tmp_path / "a")
