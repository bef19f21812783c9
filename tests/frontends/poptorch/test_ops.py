"""What PyTorch's databases leave out: tails, saturation, failures, complex numbers, lists of tensors, and writes."""

import copy
import math

import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torch.nn import functional as F

import poptorch
from tests.frontends.poptorch.samples import assert_like_pytorch, compare, sample_of
from tests.frontends.poptorch.support import Function, assert_trains_like_pytorch, on_device

NAN, INF = math.nan, math.inf
ANGLES = torch.polar(torch.ones(3, 2), torch.arange(6.0).view(3, 2))


def varied(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


def numbers(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (torch.erfc, [4, 5, 9]),
        (torch.special.erfcx, [30, 1e4]),
        (torch.special.log_ndtr, [-50, 6, 10]),
        (torch.special.ndtri, [1e-30, 1e-7]),
        (torch.erfinv, [1e-20, 0.999999]),
        (torch.erf, [1e-20, 1e-4]),
        (torch.expm1, [1e-20]),
        (torch.sigmoid, [-80]),
        (F.logsigmoid, [30, 80]),
        (F.softplus, [-80]),
        (F.mish, [-60]),
        (F.silu, [-60]),
        (F.elu, [-1e-20]),
        (lambda x: torch.hypot(x, x * 2), [1e-30, 1e30]),
    ],
)
def test_tails_keep_their_relative_precision(function, points):
    x = torch.tensor(points, dtype=torch.float32)
    torch.testing.assert_close(on_device(function, x), function(x.double()).float(), rtol=1e-5, atol=0)


def gradient_on_device(function, x):
    model = Function(lambda x: poptorch.identity_loss(function(x), "sum"), nn.Parameter(x.detach().clone()))
    executor = poptorch.trainingModel(model, poptorch.Options().anchorTensor("gradient", "Gradient___weights.0"))
    executor()
    return executor.getAnchoredTensor("gradient").tolist()


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (torch.amax, [0, 0.25, 0.25, 0.25, 0.25]),
        (torch.median, [0, 0.25, 0.25, 0.25, 0.25]),
        (lambda x: x.norm(INF), [0, 0.25, 0.25, 0.25, 0.25]),
        (lambda x: x.max(0).values, [0, 1, 0, 0, 0]),
        (lambda x: torch.minimum(x, torch.tensor(2.0)), [1, 0.5, 0.5, 0.5, 0.5]),
        (lambda x: torch.maximum(x - 3, torch.tensor(0.0)).sqrt(), [0, 0, 0, 0, 0]),
        (lambda x: F.embedding_bag(torch.tensor([[0, 3, 1]]), x[:, None], mode="max"), [0, 0, 0, 1, 0]),
    ],
)
def test_gradients_at_ties(function, gradient):
    assert gradient_on_device(function, numbers(1, 2, 2, 2, 2)) == gradient


def test_saturated_probabilities_have_finite_gradients():
    logits, targets = numbers(20, 20, -120, -120, 0), torch.tensor([1, 0, 1, 0, 1.0])
    gradient = gradient_on_device(lambda x: F.binary_cross_entropy(x.sigmoid(), targets, reduction="none"), logits)
    assert gradient == [0, 0, 0, 0, -0.5]


def test_a_nan_is_not_lost():
    x = torch.tensor([[1, NAN, 3, 0, 2], [-INF, 2, 1, INF, 0]])
    functions = [
        lambda x: x.median(1),
        lambda x: x.median(),
        lambda x: (x.cummax(1), x.cummin(1)),
        lambda x: torch.ones(5).clamp(min=x),
        lambda x: torch.ops.aten._safe_softmax(x, 1),
        lambda x: (x.amax(1), x.sign(), x.logcumsumexp(1)),
    ]
    assert compare([sample_of(function, x) for function in functions]) == (len(functions), [])


def test_gradient_clipping_s_helpers_work_on_lists():
    assert_like_pytorch(lambda x: torch.nn.utils.get_total_norm(list(x), foreach=True), varied(2, 3).detach())


def test_16_bit_operands_keep_their_type():
    x = varied(3, 3).detach().round().bfloat16().requires_grad_()
    functions = [
        lambda x: (x.amax(0), x.median(), torch.maximum(x, x.T), x.div(x.T + 0.5, rounding_mode="floor")),
        lambda x: (x.erfc(), x.abs().add(1).lgamma(), x.logcumsumexp(0), x.hypot(x.T + 0.5), x.sinc()),
        lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).to(x.dtype)),
    ]
    on_host = [function(x) for function in functions]

    def with_loss(x):
        results = [function(x) for function in functions]
        return results, poptorch.identity_loss(sum(y.sum() for y in (*results[0], *results[1], results[2])), "none")

    model = Function(with_loss, nn.Parameter(x))
    torch.testing.assert_close(poptorch.trainingModel(model)()[0], on_host, rtol=0.02, atol=0.01)


def test_shift_operators():
    assert_like_pytorch(lambda x, by: (x << by, x >> by, x << 2), torch.tensor([5, -9, 64]), torch.tensor([0, 1, 3]))


def rotated(x):
    pairs = torch.view_as_complex(x.view(2, 3, 2, 2))
    return torch.view_as_real(pairs * ANGLES[x[0].argmax(1) % 3]).flatten(2)


def spectrogram(x):
    bins = torch.stft(x.flatten(1), 6, 2, window=torch.hann_window(6), return_complex=True)
    return bins[..., :-1].abs() ** 2, bins.reshape(-1, bins.shape[-1]).real, bins.imag


def filtered(x):
    signal, window = x.flatten(), torch.hann_window(8)
    return torch.istft(
        torch.stft(signal, 8, window=window, return_complex=True) * torch.arange(5)[:, None], 8, window=window
    )


def complex_arithmetic(x):
    z = torch.complex(x[0], x[1])
    w = (1j * x[0]).exp() / (z.conj() + 3) - 2 * z.t().t().detach()
    return w.angle(), (-w).sum(0), w.mean(1).flip(0), torch.fft.fftshift(w)


def write_through_parts(x):
    y = x * 2
    z = torch.view_as_complex(y.view(2, 3, 2, 2))
    z[0].imag.mul_(3)
    return y, z


def gaussian(x):
    covariance = x @ x.mT + torch.eye(3)
    return torch.distributions.MultivariateNormal(x[..., 0], covariance).log_prob(x[..., 1:].permute(2, 0, 1))


def for_each(x):
    a, b = [row * 1 for row in x], [row.cos() for row in x]
    torch._foreach_lerp_(b, list(x), 0.25)
    torch._foreach_mul_(a, [2, 3])
    torch._foreach_add_(a, b, alpha=0.5)
    torch._foreach_addcmul_(a, b, b, 2)
    spare = [row.detach() for row in torch._foreach_div(a, torch.tensor(3.0))]
    torch._foreach_copy_(spare[:1], [b[0].detach()])
    torch._foreach_zero_(spare[1:])
    return (
        torch._foreach_norm(a, 3),
        torch._foreach_max(spare),
        torch._foreach_maximum(a, 0.1),
        torch._foreach_minimum(a, b),
        torch._foreach_pow(2, b),
        torch._foreach_addcdiv(a, a, torch._foreach_exp(b), [2, 3]),
        torch._foreach_addcmul(spare, spare, spare, torch.tensor([2.0, 3.0])),
        spare,
    )


def antialiased(x):
    return [
        F.interpolate(x.repeat(1, 3, 2)[None], mode=mode, antialias=True, **size)
        for mode in ("bilinear", "bicubic")
        for size in ({"size": (4, 11)}, {"scale_factor": 0.6}, {"size": (1, 3), "align_corners": True})
    ]


def scaled_by_frequency(x):
    return F.embedding(torch.tensor([[0, 2, 2], [1, 2, 1]]), x[0], padding_idx=0, scale_grad_by_freq=True)


@pytest.mark.parametrize(
    "function",
    [
        *(rotated, spectrogram, filtered, complex_arithmetic, write_through_parts),
        *(gaussian, for_each, antialiased, scaled_by_frequency),
    ],
)
def test_values_and_gradients_match_pytorch(function):
    assert_like_pytorch(function, varied(2, 3, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.fft.rfft, "view_as_real"),
        (lambda x: torch.fft.rfft(x).sqrt().abs(), "sqrt.* on torch.complex64"),
        (lambda x: torch.fft.rfft(x).mul_(2).abs(), "mul_.* on torch.complex64"),
        (torch.linalg.cholesky, f"at {__file__.rpartition('test_ops')[0]}.*not positive-definite"),
        (torch.linalg.inv, "singular"),
        (lambda x: torch.linalg.solve(x, x[0]), "singular"),
    ],
)
def test_what_has_no_result_is_an_error(function, message):
    with pytest.raises(poptorch.Error, match=message):
        on_device(function, torch.ones(2, 2))


def test_training_stops_at_a_matrix_without_a_factor_and_keeps_its_weights():
    weight = nn.Parameter(torch.eye(2))
    model = Function(lambda w, x: poptorch.identity_loss(torch.linalg.cholesky(w + x), "sum"), weight)
    executor = poptorch.trainingModel(model)
    with pytest.raises(poptorch.Error, match="not positive-definite"):
        executor(-2 * torch.eye(2))
    assert weight.tolist() == [[1, 0], [0, 1]]


def test_the_ex_forms_report_a_failure_instead():
    x = torch.stack([torch.eye(2), torch.ones(2, 2)])
    codes = on_device(lambda x: (torch.linalg.cholesky_ex(x).info, torch.linalg.inv_ex(x).info), x)
    assert [code.tolist() for code in codes] == [[0, 2], [0, 1]]


class Renormalised(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(6, 4, max_norm=1.5)

    def forward(self, indices):
        return F.mse_loss(self.table(indices), torch.ones(*indices.shape, 4))


def test_max_norm_shrinks_the_rows_that_are_read():
    model, indices = Renormalised(), torch.tensor([[0, 2, 2], [5, 0, 1]])
    reference = copy.deepcopy(model)
    torch.testing.assert_close(poptorch.inferenceModel(model.table)(indices), reference.table(indices))
    assert_trains_like_pytorch(Renormalised(), lambda model: torch.optim.SGD(model.parameters(), 0.5), [indices])


DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "uniform": lambda x: x.uniform_(-2, 5),
    "normal": lambda x: torch.normal(x, x * 3),
    "normal_": lambda x: x.normal_(2, 0.5),
    "log_normal": lambda x: x.log_normal_(0.5, 0.3),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.bernoulli_(0.8),
    "exponential": lambda x: x.exponential_(3),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.2),
    "randint": lambda x: torch.randint(-3, 9, x.shape),
    "wide randint": lambda x: torch.randint_like(x, 10**6, dtype=torch.int32),
    "randint below a constant tensor": lambda x: torch.randint_like(x, torch.tensor(5)),
    "randint below an input": lambda x: torch.randint_like(x, (x[0] * 25).long()),
    "random_": lambda x: x.random_(7),
    "randperm": lambda x: torch.randperm(len(x)),
    "multinomial": lambda x: (x[:4] * torch.arange(4)).multinomial(len(x), replacement=True),
    "multinomial once": lambda x: (x[:, None] * torch.arange(1, 5)).multinomial(2)[:, 1],
    "dropout": lambda x: F.dropout(x, 0.25),
    "rrelu": lambda x: F.rrelu(-x, 0.1, 0.4, training=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_follow_pytorch_s_distributions(name):
    """Two sets of 20,000 draws from one distribution lie this far apart about once in 100,000 times."""
    torch.manual_seed(0)
    x = torch.full((20_000,), 0.3)
    got = on_device(lambda x: DRAWS[name](x.clone()), x, options=poptorch.Options().randomSeed(0))
    assert (
        ks_2samp(got.float().round(decimals=5), DRAWS[name](x).float().round(decimals=5), method="asymp").statistic
        < 0.025
    )


def test_randint_like_refuses_a_tensor_that_leaves_nothing_to_draw():
    with pytest.raises(poptorch.Error, match=r"randint_like, at .*test_ops.py:\d+, got a `high` below 1"):
        on_device(lambda x: torch.randint_like(x, x[0]), torch.tensor([0, 3]))


def test_what_embeddings_cannot_do_is_refused():
    indices = torch.tensor([[0, 2], [5, 0]])
    bag = Function(lambda w, x: F.embedding_bag(x, w, scale_grad_by_freq=True).sum(), nn.Parameter(torch.ones(6, 2)))
    with pytest.raises(poptorch.Error, match="scale_grad_by_freq"):
        poptorch.trainingModel(bag)(indices)
