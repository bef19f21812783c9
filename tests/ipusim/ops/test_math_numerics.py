"""What the rows of the op tests cannot see: accuracy, limits, float16 and float8."""

import numpy as np
import pytest
from scipy import special

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import current_emitter
from ipusim.ops import activation, arithmetic, elementwise, float8, gelu, loss, reduction
from ipusim.ops.softmax import LogSoftmax, LogSoftmaxGrad, Softmax, SoftmaxGrad
from ipusim.ops.trigonometry import Atan2
from ipusim.types import FLOAT8_143, FLOAT8_152, FLOAT16, FLOAT32
from ipusim.value import full
from poprep.compiler.autodiff import backpropagate
from tests.running import assert_same_bits, run


def value(function, *inputs):
    return run(function, [np.asarray(x)[None] for x in inputs])[0][0]


def gradient(function, *inputs, of=0, seed=1):
    def backward(*xs):
        graph, y = current_emitter(), function(*xs)
        return backpropagate(graph.schedule(), {y: full(y.shape, y.dtype, seed)}, [xs[of]], graph)[xs[of]]

    return value(backward, *inputs)


def test_float32_erf_is_accurate_over_the_whole_range():
    x = np.concatenate([np.linspace(0, 6, 200_001), np.logspace(-30, 38, 2001), [np.inf, np.nan]]).astype(np.float32)
    for signed in (x, -x):
        np.testing.assert_allclose(value(gelu.Erf(), signed), special.erf(signed.astype(float)), rtol=4e-7)


def test_float32_gelu_and_its_gradient_are_accurate():
    x = np.linspace(-12, 12, 20_001, dtype=np.float32)
    exact = x.astype(float)
    cdf, density = special.ndtr(exact), np.exp(-(exact**2) / 2) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(value(gelu.GeluErf(), x), exact * cdf, rtol=5e-7, atol=5e-7)
    np.testing.assert_allclose(gradient(gelu.GeluErf(), x), cdf + exact * density, atol=5e-7)


@pytest.mark.parametrize("op", [gelu.Gelu(), gelu.GeluErf(), activation.Swish(), activation.Softplus()], ids=str)
def test_smooth_rectifiers_survive_huge_inputs(op):
    x = np.float32([-1e15, -200, 200, 1e15])
    assert value(op, x).tolist() == np.maximum(x, 0).tolist()
    assert gradient(op, x).tolist() == [0, 0, 1, 1]


def test_exponentials_do_not_overflow():
    x = np.float32([1000, 1000, -np.inf])
    assert value(Softmax(0), x).tolist() == [0.5, 0.5, 0]
    np.testing.assert_allclose(value(LogSoftmax(0), x), [-np.log(2), -np.log(2), -np.inf])
    np.testing.assert_allclose(value(reduction.ReduceLogSumExp((0,)), x), 1000 + np.log(2))
    assert value(reduction.ReduceLogSumExp((0,)), x[2:]) == -np.inf


@pytest.mark.parametrize("length", [7, 1001])
@pytest.mark.parametrize("op", [Softmax(1), LogSoftmax(1), SoftmaxGrad(1), LogSoftmaxGrad(1)], ids=str)
def test_cutting_a_large_softmax_changes_no_bit(op, length, rng):
    x = rng.standard_normal((3, 100_000 // length, length))  # float32 would be compiled.
    inputs = [x[:1], x] if op.name.endswith("Grad") else [x]
    assert_same_bits(op.run(*inputs), op.compute(2, *inputs))


def test_gradients_at_singular_points():
    zeros = np.zeros(2, np.float32)
    assert gradient(Atan2(), zeros, zeros).tolist() == [0, 0]
    assert gradient(reduction.ReduceL2((0,)), zeros).tolist() == [0, 0]
    assert gradient(elementwise.Pow(), zeros, zeros + 2, of=1).tolist() == [0, 0]
    assert gradient(reduction.ReduceMax((0,)), zeros).tolist() == [1, 1]
    assert gradient(arithmetic.Clip(0, 6), np.float32([0, 3, 6])).tolist() == [0, 1, 0]


def test_float16_formulas_do_not_overflow_on_the_way():
    x = np.full(3000, 400, np.float16)
    assert value(reduction.ReduceMean((0,)), x) == 400
    assert value(reduction.ReduceL2((0,)), x) == np.float16(400 * np.sqrt(3000))
    assert value(lambda t: loss.l1_loss(t, 0.01, "sum"), x) == 12000
    assert value(lambda t: arithmetic.scaled_add(t, t, 1000, -999), x[:1]) == 400
    assert gradient(elementwise.Div(), x[:1], x[:1], of=1) == np.float16(-1 / 400)


def test_the_float32_scale_of_a_float16_tensor_gets_a_float32_gradient():
    found = gradient(elementwise.Mul(), np.full(3000, 400, np.float16), np.float32(1e-3), of=1)
    assert (found, found.dtype) == (1_200_000, FLOAT32)


def test_an_unlikely_label_keeps_its_whole_gradient_in_float16():
    def cross_entropy(x, labels):
        return loss.nll_loss(Softmax(1)(x), labels, "sum")

    assert gradient(cross_entropy, np.float16([[0, 20]]), np.int32([0]), seed=1024).tolist() == [[-1024, 1024]]


def test_likelihoods_have_floors():
    def nll(x, labels):
        return loss.nll_loss(x, labels, "sum")

    np.testing.assert_allclose(value(nll, np.float32([0, 1]), np.int32(0)), -np.log(1e-7))
    np.testing.assert_allclose(gradient(nll, np.float32([0, 1]), np.int32(0)), [-1e10, 0])
    assert value(nll, np.float16([0, 1]), np.int32(0)) == np.float16(-np.log(6.104e-5))


def test_a_mean_counts_only_the_labels_that_are_not_ignored():
    def nll(x, labels):
        return loss.nll_loss(x, labels, "mean", ignore_index=-1, log_probabilities=True)

    x = np.full((70_001, 1), -2, np.float16)
    assert value(nll, x, np.uint32([0] * 70_000 + [2**32 - 1])) == 2
    assert value(nll, x[:2], np.int32([-1, -1])) == 0


@pytest.mark.parametrize(("dtype", "largest", "rounded"), [(FLOAT8_143, 240, 2.25), (FLOAT8_152, 57344, 2.0)])
def test_float8_casts_scale_round_and_overflow_to_nan(dtype, largest, rounded):
    narrow = value(
        lambda x, s: float8.scale_to_float8(x, s, dtype), np.float32([1.1, -largest / 2, largest]), np.int32(1)
    )
    np.testing.assert_array_equal(narrow.astype(float), [rounded, -largest, np.nan])
    wide = value(lambda x, s: float8.scale_from_float8(x, s, FLOAT16), narrow[:2], np.int32(-2))
    assert wide.tolist() == [rounded / 4, -largest / 4]


def test_a_scale_beyond_six_bits_raises_or_wraps_round():
    assert [value(float8.Log2Scale(), np.int32(scale)) for scale in (-32, 31)] == [-32, 31]
    assert value(float8.Log2Scale(checked=False), np.int32(33)) == -31
    with pytest.raises(poplar_application_runtime_error, match="but it is 32"):
        value(float8.Log2Scale(), np.int32(32))
