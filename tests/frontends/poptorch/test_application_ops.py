"""The ops that public programs build from C++, against what their documentation says in PyTorch's terms."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poprep
import poptorch
from tests.frontends.poptorch.support import Classifier, Function, batch, on_device, replicated, step_in_pytorch


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def op(name, domain="ai.graphcore", **attributes):
    return lambda *inputs: poptorch.custom_op(inputs, name, domain, 1, inputs[:1], attributes)[0]


def value_and_gradients(function, inputs, dy, replicas=1):
    """With several replicas, `dy` and the results have a first axis for them, and so has the one input."""

    def loss(*arguments):
        *weights, offset, own_dy = arguments
        y = function(weights[0] + offset[0], *weights[1:])
        return y[None], poptorch.identity_loss(y * own_dy[0], "sum")

    per_replica = replicas > 1
    weights = [nn.Parameter(torch.zeros_like(x[0]) if per_replica else x.clone()) for x in inputs]
    options = replicated(replicas).outputMode(poptorch.OutputMode.All)
    for index in range(len(weights)):
        options.anchorTensor(str(index), f"Gradient___weights.{index}")
    model = Function(loss, *weights)
    executor = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1))
    y, _ = executor(inputs[0] if per_replica else torch.zeros(1), dy if per_replica else dy[None])
    gradients = [executor.getAnchoredTensor(str(index)).reshape(x.shape) for index, x in enumerate(inputs)]
    return y if per_replica else y[0], *gradients


BLOCKS = normal(3, 2, 2)
MATRIX = torch.zeros(4, 6)
MATRIX[2:, :2], MATRIX[:2, 4:], MATRIX[:2, :2] = BLOCKS
SPARSE = {
    "n_rows": 4,
    "n_cols": 6,
    "block_size": 2,
    "rows": [2, 0, 0],
    "cols": [0, 4, 0],
    "values": BLOCKS.flatten().tolist(),
}
POINTS = [normal(3, 4), torch.cat([normal(4, 4), normal(3, 4)[:1]])]  # One distance is 0.
CASES = {
    "RemapCE": (op("RemapCE", grain_size=8, debug_str="x"), lambda x: x * 1, [normal(2, 3)]),
    "CopyTensor": (op("CopyTensor"), lambda x: x * 1, [normal(2, 3)]),
    "LeakyRelu": (op("LeakyRelu", "custom.ops", alpha=0.25), nn.LeakyReLU(0.25), [normal(3, 3)]),
    "AutogradProxy": (
        lambda x: op("AutogradProxy")(x * x, 3 * x),
        lambda x: 3 * x + (x * x - 3 * x).detach(),
        [normal(5)],
    ),
    "L1Distance": (op("L1Distance", root_path="."), lambda a, b: torch.cdist(a, b, 1), POINTS),
    "L2Distance": (op("L2Distance", root_path="."), torch.cdist, POINTS),
    "sparse_dense": (op("StaticSparseMatmul", mode="sparse_dense", **SPARSE), lambda x: MATRIX @ x, [normal(6, 3)]),
    "dense_sparse": (op("StaticSparseMatmul", mode="dense_sparse", **SPARSE), lambda x: x @ MATRIX, [normal(3, 4)]),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients_are_those_of_the_formula(name):
    function, formula, inputs = CASES[name]
    leaves = [x.clone().requires_grad_() for x in inputs]
    dy = normal(*(y := formula(*leaves)).shape)
    assert_close(value_and_gradients(function, inputs, dy), (y, *torch.autograd.grad(y, leaves, dy)))


@pytest.mark.parametrize("backwards", [False, True])
def test_an_all_reduce_sums_in_one_pass_only(backwards):
    x, dy = normal(4, 3), normal(4, 3).flip(0) + 1
    reduce = op("ReplicatedAllReduceTP", op="sum", backwards=backwards, __collectiveReplicaGrouping=[4, 2, 2])
    y, dx = value_and_gradients(reduce, [x], dy, replicas=4)
    assert_close(y, x if backwards else x + x.roll(2, 0))
    assert_close(dx, dy + dy.roll(2, 0) if backwards else dy)


def test_all_to_all_exchanges_parts_and_sends_their_gradients_back():
    def exchanged(x):
        return x.reshape(2, 2, 2, 3).transpose(0, 1).reshape(2, 4, 3)

    x, dy = normal(2, 4, 3), normal(2, 4, 3) ** 2
    y, dx = value_and_gradients(op("ReplicatedAllToAll"), [x], dy, replicas=2)
    assert_close((y, dx), (exchanged(x), exchanged(dy)))


def quantise(rounding="nearest", fwd=True, bwd="ste"):
    return op("SimulatedQuant", exponent_bits=2, mantissa_bits=1, rounding=rounding, fwd=fwd, bwd=bwd, root_path=".")


@pytest.mark.parametrize(("fwd", "bwd"), [(True, "ste"), (True, "stop"), (False, "quantise")])
def test_quantising_picks_the_nearest_number_of_the_format(fwd, bwd):
    numbers = torch.tensor([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])

    def nearest(x):  # Of two that are equally near, the first, which is the smaller.
        return numbers[(x.abs()[:, None] - numbers).abs().argmin(1)] * x.sign()

    x = torch.arange(-64, 64) / 16
    dy = x.flip(0)
    y, dx = value_and_gradients(lambda x: quantise(fwd=fwd, bwd=bwd)(x) + 0 * x, [x], dy)
    assert_close((y, dx), (nearest(x) if fwd else x, {"ste": dy, "stop": 0 * dy, "quantise": nearest(dy)}[bwd]))


def test_stochastic_quantising_keeps_the_mean_in_both_passes():
    x, dy = torch.full((4000,), -1.35), torch.full((4000,), 2.2)
    y, dx = value_and_gradients(quantise("stochastic", bwd="quantise"), [x], dy)
    assert (y.unique().tolist(), dx.unique().tolist()) == ([-1.5, -1], [2, 3])
    assert_close((y.mean(), dx.mean()), (x[0], dy[0]), atol=0.03, rtol=0)
    assert abs(torch.corrcoef(torch.stack([y, dx]))[0, 1]) < 0.1


def test_optimum_s_codes_are_interleaved_over_four_words():
    codes = torch.randint(16, (2, 2, 16), generator=torch.Generator().manual_seed(0))
    packed = (codes.reshape(2, 2, 4, 4) << torch.tensor([[0], [4], [8], [12]])).sum(2).to(torch.int16)
    scale, bias, dy = normal(2, 2, 1), normal(2, 2, 1) + 1, normal(2, 32)
    decompress = op("GroupQuantizeDecompress", "optimum.custom_ops", root_path=".")
    results = value_and_gradients(lambda *weights: decompress(packed, *weights), [scale, bias], dy)
    parts = dy.reshape(2, 2, 16)
    assert_close(results, ((codes * scale + bias).reshape(2, 32), (parts * codes).sum(2, True), parts.sum(2, True)))


def test_a_box_suppresses_only_those_of_its_class():
    boxes = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 1.5], [1, 1, 3, 3.0]]).repeat(2, 1, 1)
    scores = torch.tensor([[[0.9, 0.0], [0.8, 0.7], [0.6, 0.05]], [[0.0, 0.0], [0.0, 0.0], [0.0, 0.5]]])
    attributes = {"threshold": 0.5, "scoreThreshold": 0.1, "numDetections": 3, "useGather": 1}
    indices, best, corners, classes, counts = on_device(
        lambda *inputs: poptorch.custom_op(inputs, "Nms", "ai.graphcore", 1, [scores] * 5, attributes), scores, boxes
    )
    assert (indices.tolist(), counts.tolist()) == ([[0, 1, 2], [2, -1, -1]], [3, 1])
    assert (classes[0].tolist(), classes[1, 0]) == ([0, 1, 0], 1)
    assert_close((best, corners[0]), (torch.tensor([[0.9, 0.7, 0.6], [0.5, 0, 0]]), boxes[0]))


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Classifier(), Classifier().requires_grad_(False)
        nn.init.zeros_(self.teacher.hidden.bias)

    def pairs(self):
        return zip(self.student.parameters(), self.teacher.parameters())

    def forward(self, x, factor):
        with torch.no_grad():
            for pair in self.pairs():
                op("ExpMovAvg", "com.acme")(*pair, factor)
        return nn.functional.mse_loss(self.student(x), self.teacher(x))


@pytest.mark.parametrize(("replicas", "accumulation", "sharded"), [(1, 1, False), (2, 3, False), (2, 3, True)])
def test_a_moving_average_follows_each_update_once(replicas, accumulation, sharded):
    model, options, count = Distilling(), replicated(replicas, accumulation), replicas * accumulation
    if sharded:
        location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
        options.TensorLocations.setWeightLocation(location.minElementsForReplicatedTensorSharding(1))
    reference = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, options, torch.optim.SGD(model.student.parameters(), 1))
    for factor in (0.9, 0.5):
        inputs = batch(12)[0], torch.full((count,), factor)
        executor(*inputs)
        step_in_pytorch(reference, torch.optim.SGD(reference.student.parameters(), 1), inputs, count)
        for weight, average in reference.pairs():
            average.lerp_(weight.detach(), 1 - factor)
    assert_close(model.state_dict(), reference.state_dict())


def test_a_moving_average_needs_weights():
    with pytest.raises(poptorch.Error, match="ExpMovAvg takes two weights"):
        on_device(lambda x: op("ExpMovAvg", "com.acme")(x, x, x), torch.ones(1))


def test_a_ctc_loss_takes_an_output_type_that_names_none():
    inputs = normal(6, 2, 4).log_softmax(-1), torch.tensor([[1, 2], [3, 1]]), torch.tensor([6, 6]), torch.tensor([2, 2])
    attributes = {"reduction": "Sum", "outDataType": "UNDIFINED", "enableReducedClassesInLabel": True}
    loss = on_device(lambda *x: poptorch.custom_op(x, "Ctc", "ai.graphcore", 1, x[:2], attributes)[0], *inputs)
    assert_close(loss, nn.functional.ctc_loss(*inputs, reduction="sum"))


def test_a_user_s_class_goes_before_an_application_s_op(monkeypatch):
    class Doubling(poprep.CustomOp):
        def forward(self, x):
            return 2 * x

    monkeypatch.setattr("poptorch._custom_op.user_ops", lambda: {"RemapCE": Doubling})
    assert on_device(op("RemapCE"), torch.ones(1)).item() == 2


def test_an_op_without_a_definition_names_both_remedies():
    with pytest.raises(poptorch.Error, match=r"(?s)poprep stub-library.*poprep\.CustomOp"):
        on_device(op("Unheard"), torch.ones(1))
