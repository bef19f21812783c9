"""Where an export differs from its module in training, a session says so, and the difference can be mended."""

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
    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(torch.ones(1, 1, 1, 1))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen.add_(x.sum())
        return nn.functional.scaled_dot_product_attention(x, x[:, :, :1], self.values, dropout_p=0.25).mean()


IDS = torch.tensor([[0, 1, 2], [1, 4, 3]])


def export(module, x, folder, **options):
    path = folder / "model.onnx"
    torch.onnx.export(module, (x,), path, input_names=["x"], output_names=["loss"], verbose=False, **options)
    return path


def restored(path):
    transformer = popart.GraphTransformer(path)
    transformer.prepareNodesForTraining()
    return transformer.getModelProto()


def training(model, caplog):
    """Return a session, and what making it has warned of."""
    caplog.clear()
    session = prepared(None, ["loss"], loss="loss", optimizer=popart.ConstSGD(0.1), model=model)
    return session, "\n".join(record.getMessage() for record in caplog.records if record.name == "popart.builder")


def test_a_restored_export_takes_pytorchs_step(tmp_path, caplog):
    torch.manual_seed(0)
    net = Net()
    path = export(net, IDS, tmp_path, optimize=False)
    _, warnings = training(path, caplog)
    assert warnings.count("prepareNodesForTraining") == len(warnings.splitlines()) == 3
    assert "batch norms" in warnings and "padding_idx of 'table.weight'" in warnings and "detach()" in warnings

    session, warnings = training(restored(path), caplog)
    assert not warnings
    loss = net(IDS)
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    np.testing.assert_allclose(run(session, x=IDS.numpy())["loss"], loss.item(), rtol=1e-5)
    poprep.save_checkpoint(session, tmp_path / "state.h5")
    state = poprep.read_checkpoint(tmp_path / "state.h5")
    for name, expected in net.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(state[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)


def test_the_optimisers_merges_are_reported_and_statistics_get_their_own_tensors(tmp_path, caplog):
    net = Net()
    session, warnings = training(restored(export(net, IDS, tmp_path)), caplog)
    assert "'fixed_norm.weight', 'fixed_norm.bias' are not in the export" in warnings
    assert "removed detach()" in warnings
    np.testing.assert_allclose(run(session, x=IDS.numpy())["loss"], net(IDS).item(), rtol=1e-5)
    poprep.save_checkpoint(session, tmp_path / "state.h5")
    state = poprep.read_checkpoint(tmp_path / "state.h5")
    (mean,) = (name for name in state if name.endswith("norm_running_mean"))
    np.testing.assert_allclose(state[mean], net.norm.running_mean, rtol=1e-5)


@pytest.mark.parametrize(("optimize", "remedy"), [(False, "prepareNodesForTraining"), (True, "optimize=False")])
def test_attention_dropout_and_writes_to_buffers_are_reported(optimize, remedy, tmp_path, caplog):
    x = torch.ones(1, 1, 4000, 1)
    path = export(Attending(), x, tmp_path, optimize=optimize, opset_version=23)
    dropout, writes = training(path, caplog)[1].splitlines()
    assert "attention dropout" in dropout and remedy in dropout and "buffers 'seen'" in writes
    if not optimize:
        session, warnings = training(restored(path), caplog)
        assert warnings == writes
        kept = run(session, x=x.numpy())["loss"] * 0.75 * 4000
        assert kept == pytest.approx(3000, abs=150) and kept == pytest.approx(round(kept), abs=0.01) and kept != 3000


def test_a_parameter_without_requires_grad_learns_until_it_is_frozen(tmp_path):
    module = nn.Linear(2, 2)
    module.bias.requires_grad_(False)
    builder = popart.Builder(export(module, torch.ones(1, 2), tmp_path, optimize=False))
    assert builder.getTrainableTensorIds() == ["weight", "bias"]
    builder.freezeInitializers(name for name, x in module.named_parameters() if not x.requires_grad)
    assert builder.getTrainableTensorIds() == ["weight"]


def test_torchscripts_batch_norms_are_reported_and_restored(tmp_path, caplog):
    torch.manual_seed(0)
    module, x = (
        nn.Sequential(nn.Conv1d(1, 1, 2), nn.BatchNorm1d(1), nn.Flatten(0), nn.Linear(4, 1)),
        torch.rand(2, 1, 3),
    )
    assert "do_constant_folding=False" in training(export(module, x, tmp_path, dynamo=False), caplog)[1]

    path = export(module, x, tmp_path, dynamo=False, do_constant_folding=False)
    assert "prepareNodesForTraining" in training(path, caplog)[1]
    session, warnings = training(restored(path), caplog)
    assert not warnings
    np.testing.assert_allclose(run(session, x=x.numpy())["loss"], module.train()(x).detach(), rtol=1e-4)
