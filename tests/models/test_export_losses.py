"""An export trains as its module does where the file shows how, and is refused where it shows a loss."""

import numpy as np
import pytest
import torch
from torch import nn

import popart
import poprep
from tests.frontends.popart.sessions import prepared, run


class Net(nn.Module):
    """Has a padding index, a detach, batch norms in both modes, a buffer, a constant and an exponent that learns."""

    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 4)
        self.norm, self.fixed_norm = nn.BatchNorm1d(3, momentum=0.2), nn.BatchNorm1d(3).eval()
        self.register_buffer("frequency", torch.rand(4))
        self.shift, self.power = torch.rand(4), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        h = self.fixed_norm(self.norm(self.table(x) + self.shift))
        return ((self.dense(h) * h.detach() * self.frequency).pow(2) + 1).pow(self.power).mean()


class Attending(nn.Module):
    def __init__(self, counts=False):
        super().__init__()
        self.counts = counts
        self.values = nn.Parameter(torch.ones(1, 1, 1, 1))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.counts:
            self.seen.add_(x.sum())
        return nn.functional.scaled_dot_product_attention(x, x[:, :, :1], self.values, dropout_p=0.25).mean()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.table(x)).mean()


class Detaching(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * super().forward(x + 1).detach()).mean()


def normalising(*first):
    return nn.Sequential(*first, nn.BatchNorm1d(2), nn.Flatten(0), nn.Linear(8, 1))


SIGNAL = torch.arange(8.0).reshape(2, 2, 2)
IDS = torch.tensor([[0, 1, 2], [1, 4, 3]])


def export(module, x, folder, **options):
    path = folder / "model.onnx"
    torch.onnx.export(module, (x,), path, input_names=["x"], output_names=["loss"], verbose=False, **options)
    return path


def training(model):
    return prepared(None, ["loss"], loss="loss", optimizer=popart.ConstSGD(0.1), model=model)


def test_an_unoptimised_export_takes_pytorchs_step(tmp_path):
    torch.manual_seed(0)
    net = Net()
    session = training(export(net, IDS, tmp_path, optimize=False))
    loss = net(IDS)
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    np.testing.assert_allclose(run(session, x=IDS.numpy())["loss"], loss.item(), rtol=1e-5)
    poprep.save_checkpoint(session, tmp_path / "state.h5")
    state = poprep.read_checkpoint(tmp_path / "state.h5")
    for name, expected in net.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(state[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("module", "x", "options", "loss"),
    [
        (Tied(), IDS, {}, "copies of the tied weights"),
        (Tied(), IDS, {"dynamo": False}, "copy of the tied weights"),
        (normalising(nn.Conv1d(2, 2, 1)), SIGNAL, {}, "batch norm was merged"),
        (normalising(nn.Conv1d(2, 2, 1)), SIGNAL, {"dynamo": False}, "batch norm was merged"),
        (normalising(), SIGNAL, {}, "is not in it"),
        (normalising(), SIGNAL, {"dynamo": False}, "was merged with"),
        (Detaching(2, 2), SIGNAL, {}, r"detach\(\)"),
        (Attending(), torch.ones(1, 1, 4, 1), {"opset_version": 23}, "dropout"),
        (Attending(counts=True), torch.ones(1, 1, 4, 1), {"optimize": False}, "buffer 'seen'"),
    ],
)
def test_an_export_that_shows_a_loss_is_refused_for_training_only(module, x, options, loss, tmp_path):
    path = export(module, x, tmp_path, **options)
    with pytest.raises(popart.popart_exception, match=f"{loss}.*poptorch"):
        training(path)
    prepared(None, ["loss"], model=path)


def test_weights_that_have_lost_their_batch_norm_may_stay_frozen(tmp_path):
    builder = popart.Builder(export(normalising(nn.Conv1d(2, 2, 1)), SIGNAL, tmp_path, dynamo=False))
    builder.freezeInitializers(["onnx::Conv_*"])
    session = training(builder.getModelProto())
    first, second = (run(session, x=SIGNAL.numpy())["loss"] for _ in range(2))
    assert second < first


def test_attention_drops_its_share(tmp_path):
    x = torch.ones(1, 1, 4000, 1)
    session = training(export(Attending(), x, tmp_path, optimize=False, opset_version=23))
    kept = run(session, x=x.numpy())["loss"] * 0.75 * 4000
    assert kept == pytest.approx(3000, abs=150) and kept == pytest.approx(round(kept), abs=0.01)
    assert len({run(session, x=x.numpy())["loss"].item() for _ in range(4)}) > 1


def test_a_parameter_without_requires_grad_learns_until_it_is_frozen(tmp_path):
    module = nn.Linear(2, 2)
    module.bias.requires_grad_(False)
    builder = popart.Builder(export(module, torch.ones(1, 2), tmp_path, optimize=False))
    assert builder.getTrainableTensorIds() == ["weight", "bias"]
    builder.freezeInitializers(name for name, x in module.named_parameters() if not x.requires_grad)
    assert builder.getTrainableTensorIds() == ["weight"]


def test_torchscripts_batch_norms_train_after_either_remedy(tmp_path):
    module, options = normalising(nn.Conv1d(2, 2, 1)), {"dynamo": False, "do_constant_folding": False}
    for tensor in (module[1].weight, module[1].bias):
        nn.init.normal_(tensor)
    path = export(module, SIGNAL, tmp_path, **options)
    with pytest.raises(popart.popart_exception, match="prepareNodesForTraining"):
        training(path)
    transformer = popart.GraphTransformer(path)
    transformer.prepareNodesForTraining()
    path = export(module, SIGNAL, tmp_path, training=torch.onnx.TrainingMode.TRAINING, **options)
    for model in (transformer.getModelProto(), path):
        loss = run(training(model), x=SIGNAL.numpy())["loss"]
        np.testing.assert_allclose(loss, module.train()(SIGNAL).detach(), rtol=1e-4)
