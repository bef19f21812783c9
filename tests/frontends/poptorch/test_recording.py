"""Recorded ops give PyTorch's values and gradients, also through views, writes and detached tensors."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import poprep
import poptorch
from tests.frontends.poptorch.support import Function, assert_same, on_device

INDEX = torch.tensor([[0, 2, 2, 1], [1, 0, 0, 2], [2, 2, 1, 0]])


def write_into_new_tensor(x):
    y = torch.zeros(4, 5)
    y[1:, :4] = x
    y.diagonal().mul_(x[0])
    return y


def write_through_views(x):
    y = x * 1
    row, column = y[1], y.t()[2]
    row += x[0]
    column.mul_(3)
    y.view(-1)[::5] = 7
    return y + row + column[:, None]


def write_into_detached(x):
    y = x * 2
    shadow = y.detach()
    shadow += x.sin()
    return y * 3 + shadow * 5


def write_under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y[0] += x[1]
        scale = y.abs().mean()
    return y * scale


def detached_sees_later_writes(x):
    y = x * 2
    shadow = y.detach()
    y += x
    return y + shadow * 4


def attention(x, **options):
    query = x.view(1, 2, 3, 2)
    return F.scaled_dot_product_attention(query, query.flip(2), query.exp(), **options)


CASES = {
    **{f.__name__: f for f in (write_into_new_tensor, write_through_views, write_into_detached, write_under_no_grad)},
    "detached sees later writes": detached_sees_later_writes,
    "scatter into ones": lambda x: torch.ones(3, 4).scatter_add_(0, INDEX, x),
    "straight through": lambda x: x + (x.round() - x).detach(),
    "activations": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") * F.silu(x) + F.softplus(x, 2) + F.elu(x),
    "clamp and where": lambda x: torch.where(x > torch.arange(4) / 4, x.clamp(-0.5, 0.8), x**2),
    "reductions": lambda x: x.logsumexp(0) + x.var(0) + x.max(0).values + x.norm(dim=0) + x.cumsum(1).mean(0),
    "sort and topk": lambda x: x.sort(1).values[:, :2] * x.topk(2).values,
    "indexing": lambda x: x[INDEX, INDEX.flip(1)] + x.gather(0, INDEX) + x[:, torch.tensor([True] * 4)],
    "slice at a tensor": lambda x: x[None, ..., (i := x[0].argmax() // 2 + 0) : 2 + i] + x.narrow(1, i, 2),
    "remainder": lambda x: (x * 5) % x[0] + torch.fmod(x * 3, x[1]),
    "bilinear": lambda x: F.bilinear(x[:, :2], x[:, 2:], x.view(3, 2, 2), x[0, :3]),
    "fill and take": lambda x: x.index_fill(1, INDEX[0], x[0, 0]).take(INDEX * 3).diagonal_scatter(x[0, :3], 1),
    "checkpointed": lambda x: checkpoint(torch.sin, checkpoint(torch.exp, x, use_reentrant=False), use_reentrant=False),
    "gaussian loss": lambda x: F.gaussian_nll_loss(x, x.cos(), x[:, 0].abs(), full=True, eps=0.5, reduction="none"),
    "one hot": lambda x: F.one_hot(x.argmax(1), 4) * x,
    "roll": lambda x: x.view(2, 2, 3).roll((1, 1, 2), (0, 1, 2)),
    "unfold and pad": lambda x: F.pad(x[None], (2, 1), "reflect").unfold(2, 3, 2),
    "einsum": lambda x: torch.einsum("ij,kj,k->i", x, x.cos(), x[:, 0]),
    "norms": lambda x: F.layer_norm(x, (4,), x[0], x[1]) + F.rms_norm(x, (4,)) + F.group_norm(x[None], 1)[0],
    "convolution": lambda x: F.conv2d(x[None, None], x[None, None, :2, :2], stride=(1, 2), padding=1),
    "pools": lambda x: F.max_pool2d(x[None], 2, ceil_mode=True) + F.adaptive_avg_pool2d(x[None], 2),
    "interpolate": lambda x: F.interpolate(x[None, None], size=(5, 7), mode="bilinear"),
    "embedding": lambda x: F.embedding(INDEX, x, padding_idx=2),
    "causal attention": lambda x: attention(x, is_causal=True),
    "attention to nothing": lambda x: (
        attention(x, attn_mask=INDEX[:, :3] > 1, scale=0.3) + attention(x, attn_mask=INDEX[:, 1:] > 5)
    ),
    "cross entropy": lambda x: F.cross_entropy(
        x, INDEX[:, 0], x[0].detach().exp(), ignore_index=1, label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name):
    torch.manual_seed(0)
    x = nn.Parameter(torch.randn(3, 4))

    def with_loss(x):
        y = CASES[name](x)
        return y, poptorch.identity_loss(y * torch.arange(1, y.numel() + 1).view(y.shape).sin(), "sum")

    expected, loss = with_loss(x)
    (gradient,) = torch.autograd.grad(loss, x)
    options = poptorch.Options().anchorTensor("gradient", "Gradient___weights.0")
    executor = poptorch.trainingModel(Function(with_loss, x), options)
    torch.testing.assert_close(executor()[0], expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(executor.getAnchoredTensor("gradient"), gradient, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    torch.manual_seed(0)
    layer, x = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True), torch.randn(2, 5, 3)
    torch.testing.assert_close(poptorch.inferenceModel(layer)(x), layer(x))


def test_one_error_lists_every_unsupported_op_with_its_module_and_line():
    model = nn.Sequential(Function(lambda x: torch.linalg.pinv(x)), Function(lambda x: x.igamma(x)[x > 0]))
    with pytest.raises(poptorch.Error) as caught:
        poptorch.inferenceModel(model)(torch.eye(2))
    first, second, third = [line for line in str(caught.value).splitlines() if __file__ in line]
    assert "pinv" in first and "module '0'" in first
    assert "igamma" in second and "module '1'" in second
    assert "depends on" in third


def test_a_value_that_only_the_device_knows_is_refused_with_its_line():
    with pytest.raises(poptorch.Error, match=rf"needs a tensor's value in Python, at {__file__}:\d+"):
        on_device(lambda x: x if x.sum() > 0 else -x, torch.ones(2))


def test_a_buffer_may_steer_python():
    model = Function(lambda x: x[: int(model.length + 1)])
    model.register_buffer("length", torch.tensor(1))
    executor = poptorch.inferenceModel(model)
    assert_same(executor(torch.arange(4.0)), torch.arange(2.0))
    executor.load_state_dict({"length": torch.tensor(2)})
    assert_same(executor(torch.arange(4.0)), torch.arange(3.0))


def test_loops_and_branches_follow_the_data():
    def function(x, flag):
        total = torch.zeros(2)
        (y,) = poptorch.for_loop(3, lambda y: (total.add_(y), y * x)[1], [x])
        return poptorch.cond(flag, lambda: y + total, [], lambda z: -z, [y])[0]

    executor, x = poptorch.inferenceModel(Function(function)), torch.tensor([2.0, 3.0])
    assert_same(executor(x, torch.tensor(True)), x**4 + x + x**2 + x**3)
    assert_same(executor(x, torch.tensor(False)), -(x**4))


def test_dynamic_slices_read_and_write():
    def function(x, start):
        return poptorch.dynamic_update(x.clone(), -poptorch.dynamic_slice(x, 0, start, 2, 1), 0, start + 1, 2)

    x, start = torch.arange(6.0), torch.tensor([2])
    for result in (function(x, start), on_device(function, x, start)):
        assert result.tolist() == [0, 1, 2, -2, -3, 5]


def test_a_cpu_op_sees_each_replica_s_data():
    host = poptorch.CPU(lambda x, offset: torch.tensor(sorted(x.tolist())) + offset, "sort")
    options = poptorch.Options().replicationFactor(2)
    assert on_device(lambda x: host(-x, offset=1), torch.arange(4.0), options=options).tolist() == [0, 1, -2, -1]


def test_a_custom_op_trains_with_its_own_backward():
    class GradientReversal(poprep.CustomOp):
        scale: float

        def forward(self, x):
            return x

        def backward(self, dy, x, y):
            return -self.scale * dy

    def loss(w):
        (y,) = poptorch.custom_op([w], "GradientReversal", "example", 1, [w], {"scale": 3.0})
        return poptorch.identity_loss(y, "sum")

    model = Function(loss, torch.zeros(2))
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))()
    assert model.weights[0].tolist() == [3, 3]


def test_points_are_sampled_and_matched():
    points = torch.tensor([[0.0], [1], [9], [4], [20], [21]])
    assert on_device(lambda x: poptorch.fps(x, [0, 4, 6], 0.6), points).tolist() == [0, 2, 3, 4, 5]
    nearest = on_device(lambda x, y: poptorch.nearest(x, y, [0, 0, 1], [0, 0, 1]), points[:3], points[1:4].flip(0))
    assert nearest.tolist() == [0, 0, 2]


def test_a_printed_tensor_appears_at_each_call(capfd):
    executor = poptorch.inferenceModel(Function(lambda x: poptorch.ipu_print_tensor(x, "seen")))
    executor(torch.tensor([1, 2])), executor(torch.tensor([3, 4]))
    assert capfd.readouterr().err.splitlines() == ["seen: (1, 2)", "seen: (3, 4)"]


def test_inside_forward_tensors_are_on_the_ipu():
    def function(x):
        assert poptorch.isRunningOnIpu() and x.device.type == "ipu"
        return x + torch.arange(2, device=x.device) + torch.ones(2).to("ipu")

    result = on_device(function, torch.tensor([1, 1]).double())
    assert result.tolist() == [2, 3] and result.dtype == torch.float32 and not poptorch.isRunningOnIpu()
