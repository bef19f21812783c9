"""Pretrained models load from their Hugging Face folders, and what poprep writes loads with their own libraries."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

import poprep
import poptorch
from poprep.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

IDS = torch.tensor([[5, 6, 7, 8]])
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (hf.AutoModel, {"input_ids": IDS}, None),
    "distilbert/distilgpt2": (hf.AutoModelForCausalLM, {"input_ids": IDS}, {"*.attn.bias": None}),
    "google-t5/t5-small": (
        hf.AutoModelForSeq2SeqLM,
        {"input_ids": IDS, "decoder_input_ids": IDS},
        {"*.EncDecAttention.relative_attention_bias.weight": None},
    ),
    "openai/whisper-tiny": (
        hf.AutoModelForSpeechSeq2Seq,
        {"input_features": torch.linspace(-1, 1, 80 * 3000).reshape(1, 80, 3000), "decoder_input_ids": IDS},
        None,
    ),
}


def folder_of(name):
    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def through_poprep(model, inputs, folder, rename, out):
    """Load the folder into an executor of the untrained `model`, export that to `out`, and return its result."""
    executor = poptorch.inferenceModel(model.eval(), poptorch.Options().useIpuModel(True))
    executor.compile(**inputs)
    poprep.load_checkpoint(executor, folder, rename=rename)
    poprep.save_checkpoint(executor, out / "state.h5")
    assert main(["convert", str(out / "state.h5"), str(out / "model.safetensors")]) == 0
    shutil.copy(folder / "config.json", out)
    return executor(**inputs)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_transformers(name, tmp_path):
    (kind, inputs, rename), folder = MODELS[name], folder_of(name)
    untrained = kind.from_config(hf.AutoConfig.from_pretrained(folder, use_cache=False))
    result = through_poprep(untrained, inputs, folder, rename, tmp_path)
    original = kind.from_pretrained(folder)
    torch.testing.assert_close(result[0], original(**inputs)[0], rtol=1e-3, atol=1e-3)
    exported, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_model_of_timm(tmp_path):
    timm, folder = pytest.importorskip("timm"), folder_of("timm/resnet18.a1_in1k")
    x = torch.randn(1, 3, 64, 64)
    result = through_poprep(timm.create_model("resnet18"), {"x": x}, folder, None, tmp_path)
    original, exported = (timm.create_model(f"local-dir:{path}", pretrained=True).eval() for path in (folder, tmp_path))
    torch.testing.assert_close(result, original(x), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
