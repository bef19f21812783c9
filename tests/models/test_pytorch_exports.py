"""Models as `torch.onnx.export` writes them give PyTorch's outputs and gradients."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import popart


class Cnn(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.GroupNorm(2, 8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, stride=2, groups=2),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(8, 5),
        )


class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True))


class Decoder(nn.Module):
    """One block of a language model, with tied embeddings and its own loss."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 16), nn.Embedding(6, 16)
        self.norm, self.final_norm = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 16))

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        q, k, v = (t.view(batch, length, 4, 4).transpose(1, 2) for t in self.qkv(self.norm(x)).split(16, -1))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, 16))
        logits = self.final_norm(x + self.mlp(x)) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="none")


MODELS = {
    "cnn": (Cnn, lambda: torch.randn(2, 3, 12, 12)),
    "encoder": (Encoder, lambda: torch.randn(2, 5, 16)),
    "decoder": (Decoder, lambda: torch.randint(11, (2, 6))),
}
EXPORTS = {
    "default": {},
    "unoptimised": {"optimize": False},
    "torchscript": {"dynamo": False},
    **{f"torchscript-{n}": {"dynamo": False, "opset_version": n, "do_constant_folding": False} for n in (14, 17)},
}


def export(name, folder, **options):
    torch.manual_seed(0)
    make_model, make_input = MODELS[name]
    model, x, path = make_model().eval(), make_input(), folder / "model.onnx"
    with torch.no_grad():  # Equal parameters, such as two biases of zeros, would be exported as one.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], **options)
    return model, x, path


def training_session(builder, loss, anchors):
    device = popart.DeviceManager().createCpuDevice()
    return popart.TrainingSession(
        builder.getModelProto(), popart.DataFlow(1, anchors), loss, popart.ConstSGD(1), device
    )


def exported_as(parameter, weights):
    """Exporters rename and transpose parameters, and store a tied one twice, so they are found by value."""
    arrangements = {}
    for name, value in weights.items():
        for arrange in (np.transpose, np.asarray):
            if np.array_equal(arrange(value.squeeze()), parameter.squeeze()):
                arrangements[f"Gradient___{name}"] = arrange
    assert arrangements, f"No initializer holds the parameter of shape {parameter.shape}."
    return arrangements


@pytest.mark.parametrize("options", EXPORTS)
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match(name, options, tmp_path):
    model, x, path = export(name, tmp_path, **EXPORTS[options])
    expected = model(x)
    direction = torch.randn_like(expected)
    expected.backward(direction)

    builder = popart.Builder(path)
    weighted = builder.aiOnnx.mul(["y", builder.aiOnnx.constant(direction.numpy())])
    loss = builder.aiGraphcore.identityloss([weighted], popart.ReductionType.Sum)
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    places = {key: exported_as(p.detach().numpy(), weights) for key, p in model.named_parameters()}
    if name == "decoder" and options in ("default", "torchscript"):
        with pytest.raises(popart.popart_exception, match=r"tied weights 'tokens\.weight'"):
            training_session(builder, loss, ["y"])
        return
    session = training_session(builder, loss, ["y", *(id for ids in places.values() for id in ids)])
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": x.numpy()}, anchors))

    np.testing.assert_allclose(anchors["y"], expected.detach(), rtol=1e-4, atol=1e-5)
    for key, parameter in model.named_parameters():
        gradient = sum(arrange(anchors[id].squeeze()) for id, arrange in places[key].items())
        np.testing.assert_allclose(gradient, parameter.grad.squeeze(), rtol=1e-3, atol=1e-4, err_msg=key)


def test_the_decoders_constants_do_not_learn(tmp_path):
    model, _, path = export("decoder", tmp_path)
    builder = popart.Builder(path)
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    places = {id for p in model.parameters() for id in exported_as(p.detach().numpy(), weights)}
    assert {f"Gradient___{name}" for name in builder.getTrainableTensorIds()} == places
