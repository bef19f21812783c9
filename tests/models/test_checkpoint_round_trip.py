"""Weights from Hugging Face and from torch, through training, and back."""

import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import GPT2LMHeadModel

import popart
import poprep
from poprep.cli import main
from tests.frontends.popart.sessions import prepared, run
from tests.poprep.checkpoints.sessions import holding

MODEL = "distilbert/distilgpt2"
TOKENS = np.array([464, 3797, 3332, 319, 262, 2603, 290, 21256, 13], np.int32)
LENGTH, RATE = len(TOKENS) - 1, 1e-3


def gpt2_of_zeros(config):
    """GPT-2 under the names that its files use. The embedding is also the output layer."""
    builder, width, heads = popart.Builder(), config.n_embd, config.n_head
    onnx, graphcore = builder.aiOnnx, builder.aiGraphcore

    def weight(name, *shape):
        return builder.addInitializedInputTensor(np.zeros(shape, np.float32), f"transformer.{name}")

    def dense(x, name, inputs, outputs):
        return onnx.gemm([x, weight(f"{name}.weight", inputs, outputs), weight(f"{name}.bias", outputs)])

    def norm(x, name):
        scale, bias = weight(f"{name}.weight", width), weight(f"{name}.bias", width)
        return graphcore.groupnormalization([x, scale, bias], 1, config.layer_norm_epsilon)[0]

    def attention(x):
        parts = (graphcore.reshape(part, [LENGTH, heads, width // heads]) for part in onnx.split([x], 3, axis=1))
        q, k, v = map(lambda part, order: onnx.transpose([part], order), parts, ([1, 0, 2], [1, 2, 0], [1, 0, 2]))
        mask = onnx.constant(np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1))
        scores = onnx.add([graphcore.scale([onnx.matmul([q, k])], (width // heads) ** -0.5), mask])
        mixed = onnx.matmul([onnx.softmax([scores], axis=2), v])
        return graphcore.reshape(onnx.transpose([mixed], [1, 0, 2]), [LENGTH, width])

    tokens, labels = (builder.addInputTensor("INT32", [LENGTH], name) for name in ("tokens", "labels"))
    embedding = weight("wte.weight", config.vocab_size, width)
    places = onnx.gather([weight("wpe.weight", config.n_positions, width), onnx.constant(np.arange(LENGTH))])
    h = onnx.add([onnx.gather([embedding, tokens]), places])
    for layer in (f"h.{number}" for number in range(config.n_layer)):
        mixed = attention(dense(norm(h, f"{layer}.ln_1"), f"{layer}.attn.c_attn", width, 3 * width))
        h = onnx.add([h, dense(mixed, f"{layer}.attn.c_proj", width, width)])
        wide = graphcore.gelu([dense(norm(h, f"{layer}.ln_2"), f"{layer}.mlp.c_fc", width, 4 * width)])
        h = onnx.add([h, dense(wide, f"{layer}.mlp.c_proj", 4 * width, width)])
    logits = onnx.matmul([norm(h, "ln_f"), onnx.transpose([embedding], [1, 0])])
    loss = graphcore.nllloss([onnx.logsoftmax([logits]), labels], inputIsLogProbability=True)
    return prepared(builder, [loss], loss=loss, optimizer=popart.ConstSGD(RATE)), loss


def loss_of(model):
    tokens = torch.tensor(TOKENS[None], dtype=torch.long)
    return model(tokens, labels=tokens).loss


@pytest.mark.slow
def test_distilgpt2_goes_through_training_and_back_into_transformers(tmp_path):
    reference = GPT2LMHeadModel.from_pretrained(MODEL)
    session, loss = gpt2_of_zeros(reference.config)
    masks = {f"transformer.h.{number}.attn.bias": None for number in range(reference.config.n_layer)}
    poprep.load_checkpoint(session, hf_hub_download(MODEL, "model.safetensors"), rename=masks)
    before = loss_of(reference)
    np.testing.assert_allclose(run(session, tokens=TOKENS[:-1], labels=TOKENS[1:])[loss], before.item(), rtol=1e-4)
    before.backward()
    torch.optim.SGD(reference.parameters(), RATE).step()

    poprep.save_checkpoint(session, tmp_path / "state.h5")
    assert main(["convert", "--only=weights", str(tmp_path / "state.h5"), str(tmp_path / "model.safetensors")]) == 0
    shutil.copy(hf_hub_download(MODEL, "config.json"), tmp_path)
    tuned, notes = GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values())
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    torch.testing.assert_close(tuned.state_dict(), reference.state_dict(), rtol=0, atol=2e-6)
    assert loss_of(tuned) < 0.9 * before


def test_a_state_dict_and_torchs_generator_state_are_taken_as_they_are(tmp_path):
    layer = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    session, variables = holding({"weight": np.zeros((2, 3), np.float32), "bias": np.zeros(2, np.float16)})
    poprep.load_checkpoint(session, layer.state_dict(keep_vars=True), cast=True)
    assert session.get_tensor_data(variables["weight"]).tolist() == layer.weight.tolist()

    poprep.save_checkpoint(session, tmp_path / "state.h5", {"rng": torch.get_rng_state()})
    expected = torch.rand(3).tolist()
    torch.set_rng_state(torch.from_numpy(poprep.load_checkpoint(session, tmp_path / "state.h5")["rng"]))
    assert torch.rand(3).tolist() == expected
