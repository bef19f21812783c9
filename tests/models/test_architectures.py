"""Exports of well-known architectures take the same three Adam steps on four replicas as PyTorch does."""

import copy

import numpy as np
import onnx
import pytest
import torch

import popart
from poprep.onnx.tensors import to_array
from tests.frontends.popart.sessions import prepared, run
from tests.models.architectures import ARCHITECTURES, WithLoss

REPLICAS, BATCH, STEPS = 4, 2, 3
# An epsilon near the gradients' size keeps Adam from turning rounding errors around 0 into whole steps.
RATE, EPSILON = 0.01, 0.01
# The type, the exporter's options, and the error allowed in the change of the weights, relative to its length.
FORMS = {
    "float32": (torch.float32, {"optimize": False}, 1e-3),
    "float16": (torch.float16, {"optimize": False}, 0.05),
    "bfloat16": (torch.bfloat16, {"optimize": False}, 0.2),
    "opset23": (torch.float32, {"optimize": False, "opset_version": 23}, 1e-3),
}
QUICK = {("gpt2", "float32"), ("llama", "bfloat16"), ("resnet", "float32"), ("vit", "opset23"), ("gpt2", "defaults")}
LIKE_LLAMA = {"qwen3", "mixtral"}  # One form is enough for what these add to it.


def case(name, form, *values):
    marks = () if (name, form) in QUICK else pytest.mark.slow
    return pytest.param(name, *values, marks=marks, id=f"{name}-{form}")


def as_array(x):
    return (
        x.detach().float().numpy().astype(str(x.dtype).removeprefix("torch.")) if x.is_floating_point() else x.numpy()
    )


def export(name, dtype, folder, **options):
    torch.manual_seed(0)
    module, path = WithLoss(name).to(dtype).train(), folder / "model.onnx"
    names = {"input_names": ["x", "labels"], "output_names": ["loss"]}
    torch.onnx.export(module, module.batch(BATCH, dtype), path, verbose=False, **names, **options)
    return module, str(path)


def train_in_poprep(model, batches, folder):
    settings = {"defaultLearningRate": RATE, "defaultBeta1": 0.9, "defaultBeta2": 0.999, "defaultEps": EPSILON}
    optimizer = popart.Adam(
        {key: (value, True) for key, value in settings.items()},
        accl1_type=popart.DataType.FLOAT,
        accl2_type=popart.DataType.FLOAT,
    )
    mean = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
    session = prepared(None, ["loss"], loss="loss", optimizer=optimizer, model=model, replicas=REPLICAS, **mean)
    losses = [run(session, x=as_array(x), labels=as_array(labels))["loss"] for x, labels in batches]
    session.modelToHost(str(folder / "trained.onnx"))
    return np.array(losses), {x.name: to_array(x) for x in onnx.load(folder / "trained.onnx").graph.initializer}


def train_in_pytorch(module, batches):
    """The optimizer works in float32, and rounds the weights after each step, as poprep's does."""
    pairs = [(x, x.detach().float().clone()) for x in module.parameters()]
    optimizer, losses = torch.optim.Adam([wide for _, wide in pairs], RATE, eps=EPSILON), []
    for x, labels in batches:
        module.zero_grad()
        losses.append([module(*own) for own in zip(x.split(BATCH), labels.split(BATCH))])
        (sum(losses[-1]) / REPLICAS).backward()
        for weight, wide in pairs:
            wide.grad = None if weight.grad is None else weight.grad.float()
        optimizer.step()
        for weight, wide in pairs:
            wide.copy_(weight.data.copy_(wide))
    return np.array([[loss.item() for loss in step] for step in losses])


def flat(arrays):
    return np.concatenate([x.astype(np.float32).ravel() for x in arrays])


@pytest.mark.parametrize(
    ("name", "form"),
    [case(name, form, form) for name in ARCHITECTURES for form in (["float32"] if name in LIKE_LLAMA else FORMS)],
)
def test_an_unoptimised_export_follows_pytorch(name, form, tmp_path, record_property):
    dtype, options, tolerance = FORMS[form]
    module, model = export(name, dtype, tmp_path, **options)
    first, batches = copy.deepcopy(module.state_dict()), [module.batch(REPLICAS * BATCH, dtype) for _ in range(STEPS)]
    losses, trained = train_in_poprep(model, batches, tmp_path)
    wide = copy.deepcopy(module).float()
    train_in_pytorch(wide, [(x.float() if x.is_floating_point() else x, labels) for x, labels in batches])
    expected = train_in_pytorch(module, batches)

    np.testing.assert_allclose(losses, expected, rtol=tolerance / 5)
    everyone = dict(module.named_parameters(remove_duplicate=False))
    names = [key for key in everyone if key in trained]
    assert {everyone[key] for key in names} == {x for x in module.parameters() if x.grad is not None}
    start, end, exact = (flat(as_array(state[key]) for key in names) for state in (first, everyone, wide.state_dict()))
    ours = flat(trained[key] for key in names)
    error, rounding = (np.linalg.norm(x - end) / np.linalg.norm(end - start) for x in (ours, exact))
    record_property("error", str(error))
    # In bfloat16, PyTorch's own ResNet ends 0.2 to 0.4 from its float32 run, so no tighter bound means anything.
    assert error < max(tolerance, 1.5 * rounding)
    for key, buffer in module.named_buffers():
        if key in trained and "running_" not in key:
            np.testing.assert_array_equal(trained[key], as_array(buffer), err_msg=key)


@pytest.mark.parametrize("name", [case(name, "defaults") for name in ARCHITECTURES if name not in LIKE_LLAMA])
def test_a_default_export_is_refused(name, tmp_path):
    _, model = export(name, torch.float32, tmp_path)
    with pytest.raises(popart.popart_exception, match=r"would not train as its module does.*optimize=False"):
        train_in_poprep(model, [], tmp_path)
