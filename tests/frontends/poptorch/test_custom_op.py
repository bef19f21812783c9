"""`custom_op` reaches PopART's own ops, and a user's op that is made of collectives."""

import pytest
import torch
from torch.nn import functional as F

import poprep
import poptorch
from poptorch import collectives as C
from tests.frontends.poptorch.support import Function, batch, group_weights, on_device, replicated

X = batch(2)[0]


def op(name, *inputs, domain="ai.graphcore", version=1, outputs=1, **attributes):
    results = poptorch.custom_op(list(inputs), name, domain, version, [inputs[0]] * outputs, attributes)
    return results[0] if outputs == 1 else results


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: op("Scale", x, scale=3.0), 3 * X),
        (lambda x: op("Reshape", x, torch.tensor([3, 4]), domain="ai.onnx", version=5), X.view(3, 4)),
        (lambda x: op("Identity", x, domain="ai.onnx"), X),
        (lambda x: op("Shape", x, domain="ai.onnx"), torch.tensor([2, 6], dtype=torch.int32)),
        (lambda x: op("TopK", x, domain="ai.onnx", outputs=2, k=2)[1] + 1, X.topk(2).indices.int() + 1),
        (lambda x: op("Mish", x, domain="", version=18), F.mish(X)),
        (
            lambda x: op("FastGatherLastDim", x, torch.tensor([[4], [1]]), domain="poptorch.custom_ops"),
            X[[0, 1], [4, 1]][:, None],
        ),
    ],
)
def test_a_built_in_op_gives_its_value(forward, expected):
    torch.testing.assert_close(on_device(forward, X), expected)


def test_a_built_in_op_has_its_gradient():
    model = Function(lambda w: op("L1", w, **{"lambda": 0.5, "reduction": "Sum"}), X.clone())
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))()
    torch.testing.assert_close(model.weights[0].detach(), X - 0.5 * X.sign())


def test_ctc_trains_with_both_of_its_outputs():
    labels = torch.tensor([[1, 2]]), torch.tensor([6]), torch.tensor([2])
    model = Function(lambda w: op("Ctc", w.log_softmax(-1), *labels, outputs=2, reduction="Sum"), batch(6)[0][:, None])
    start = model.weights[0].detach().clone().requires_grad_()
    (expected := F.ctc_loss(start.log_softmax(-1), *labels, reduction="sum")).backward()
    loss, gradient = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))()
    torch.testing.assert_close((loss, start - model.weights[0]), (expected, start.grad))
    torch.testing.assert_close(gradient + start.softmax(-1), start.grad)


def test_a_built_in_collective_takes_popart_s_group():
    gather = lambda x: op("ReplicatedAllGather", x, __collectiveCommGroup=[2, 2])  # noqa: E731
    assert on_device(gather, torch.arange(4.0), options=replicated(4)).tolist() == [0, 2, 1, 3, 0, 2, 1, 3]


def test_a_random_op_differs_between_replicas_and_calls():
    executor = poptorch.inferenceModel(Function(lambda x: op("RandomUniformLike", x, domain="ai.onnx")), replicated(2))
    assert len(torch.cat([executor(X), executor(X)]).unique(dim=0)) == 4


def test_an_op_that_writes_changes_its_input():
    model = Function(lambda w, x: op("CopyVarUpdate", w, x), torch.zeros(2, 6))
    poptorch.inferenceModel(model)(X)
    assert torch.equal(model.weights[0], X)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: op("Nonesuch", x), r"custom op ai\.graphcore\.Nonesuch"),
        (lambda x: op("Scale", x, x, scale=2.0), "invalid number of inputs"),
        (lambda x: op("Scale", x, scale={}), "attribute 'scale'"),
        (lambda x: op("Scale", x, outputs=2, scale=2.0), "1 outputs, but 2 example_outputs"),
    ],
)
def test_a_mistake_is_named(forward, message):
    with pytest.raises(poptorch.Error, match=message):
        on_device(forward, X)


class GatheredSquares(poprep.CustomOp):
    def expand(self, x):
        return C.all_gather(x * x)


class SumWithOwnGradient(poprep.CustomOp):
    size: int

    def expand(self, x):
        return C.all_reduce(x, C.Group(self.size))

    def grad(self, dy, x, y):
        return C.all_to_all(dy, C.Group(self.size))


@pytest.mark.parametrize(
    ("name", "attributes", "result", "gradient"),
    [
        ("GatheredSquares", {}, [1, 4, 9, 16] * 2, [[4, 12], [24, 40]]),
        ("SumWithOwnGradient", {"size": 2}, [4, 6] * 2, [[0, 2], [0.5, 2.5]]),
    ],
)
def test_a_user_s_op_is_made_of_collectives(name, attributes, result, gradient):
    def forward(w, factors):
        y = op(name, w, domain="custom.ops", **attributes)
        return y, poptorch.identity_loss(y * factors[: len(y)], "sum")

    model = Function(forward, (start := torch.tensor([[1.0, 2], [3, 4]])).clone())
    executor = poptorch.trainingModel(model, replicated(2), torch.optim.SGD(model.parameters(), lr=1))
    group_weights(executor, 1, "weights.0")
    assert executor(torch.arange(8.0))[0].tolist() == result
    assert (start - model.weights[0]).tolist() == gradient
