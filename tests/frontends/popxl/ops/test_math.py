import numpy as np
import pytest
from scipy import special

import popxl
from popart import poplar_application_runtime_error
from popxl import ops
from tests.frontends.popxl.ops.evaluating import X, assert_close, evaluate, floats, ints

LABELS = [3, 0, 1]
PROBABILITIES = special.softmax(X / 4, 1)
GELU = X * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3))) / 2


def through_float8(t, log2_scale=2):
    narrow = ops.pow2scale_cast_to_fp8(t, ints(log2_scale), popxl.float8_152)
    return ops.pow2scale_cast_from_fp8(narrow, ints(-log2_scale), popxl.float16)


RESULTS = {
    "pow of unsigned": (lambda t: ops.pow(ops.cast(t + 1, popxl.uint32), -1), X == 0),
    "add": (lambda t: ops.add(t, t), 2 * X),
    "sub": (lambda t: ops.sub(1, t), 1 - X),
    "mul": (lambda t: ops.mul(t, floats([1, 2, 3, 4])), X * [1, 2, 3, 4]),
    "div": (lambda t: ops.div(t, 4), X / 4),
    "fmod": (lambda t: ops.fmod(-t, 5), -(X % 5)),
    "pow": (lambda t: ops.pow(t, 3), X**3),
    "pow by a tensor": (lambda t: ops.pow(2, t), 2**X),
    "maximum": (lambda t: ops.maximum(t, floats(4), 11 - t), np.maximum(X, 11 - X)),
    "scaled_add": (lambda t: ops.scaled_add(t, ops.cast(t, popxl.float16), floats(2), -0.5), 1.5 * X),
    "increment_mod": (lambda t: ops.increment_mod(t, 2, 5), (X + 2) % 5),
    "clip": (lambda t: ops.clip(t, 2, 7), X.clip(2, 7)),
    "clamp": (lambda t: ops.clamp(t, max=7), X.clip(None, 7)),
    "negate": (ops.negate, -X),
    "abs": (lambda t: ops.abs(t - 5), abs(X - 5)),
    "sign": (lambda t: ops.sign(t - 5), np.sign(X - 5)),
    "ceil": (lambda t: ops.ceil(t / 5), np.ceil(X / 5)),
    "floor": (lambda t: ops.floor(t / 5), X // 5),
    "sqrt": (ops.sqrt, X**0.5),
    "sqrt of integers": (lambda t: ops.sqrt(ints([8, 9])), [2, 3]),
    "exp": (ops.exp, np.exp(X)),
    "log": (lambda t: ops.log(t + 1), np.log1p(X)),
    "log2": (lambda t: ops.log2(2**t), X),
    "sin": (ops.sin, np.sin(X)),
    "cos": (ops.cos, np.cos(X)),
    "cast": (lambda t: ops.cast(t / -5, popxl.int32), -(X // 5)),
    "float8 casts": (through_float8, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 8, 10, 12]]),
    "equal": (lambda t: ops.equal(t, 3), X == 3),
    "greater": (lambda t: ops.greater(t, 3), X > 3),
    "logical_and": (lambda t: ops.logical_and(t, ints([0, 2, 0, 2])), X % 2 == 1),
    "logical_or": (lambda t: ops.logical_or(t, ints(0)), X > 0),
    "logical_not": (ops.logical_not, X == 0),
    "isnan": (lambda t: ops.isnan(t / t), X == 0),
    "isinf": (lambda t: ops.isinf(1 / t), X == 0),
    "isfinite": (lambda t: ops.isfinite(1 / t), X > 0),
    "where": (lambda t: ops.where(ops.greater(t, 3), t, -1), np.where(X > 3, X, -1)),
    "relu": (lambda t: ops.relu(t - 5), np.maximum(X - 5, 0)),
    "gelu": (ops.gelu, GELU),
    "geluerf": (ops.geluerf, X * special.ndtr(X)),
    "swish": (ops.swish, X * special.expit(X)),
    "tanh": (ops.tanh, np.tanh(X)),
    "softmax": (lambda t: ops.softmax(t, -1), special.softmax(X, 1)),
    "sum": (ops.sum, 66),
    "mean": (lambda t: ops.mean(t, -1, keepdims=True), [[1.5], [5.5], [9.5]]),
    "prod": (lambda t: ops.prod(t, 0), X.prod(0)),
    "max": (lambda t: ops.max(t, [1, 0], keepdims=True), [[11]]),
    "min": (lambda t: ops.min(t, 1), [0, 4, 8]),
    "l1": (lambda t: ops.l1(-t), 66),
    "l2": (ops.l2, 506**0.5),
    "sumsquare": (ops.sumsquare, 506),
    "logsum": (ops.logsum, np.log(66)),
    "logsumexp": (lambda t: ops.logsumexp(t, 1), special.logsumexp(X, 1)),
    "median": (lambda t: ops.median(t, 1), [1, 5, 9]),
    "argmax": (ops.argmax, [2] * 4),
    "argmin": (lambda t: ops.argmin(-t, -1, keepdim=True), [[3]] * 3),
    "cumsum": (lambda t: ops.cumsum(t, -1), X.cumsum(1)),
    "lamb_square": (lambda t: ops.lamb_square(ops.cast(t * 100, popxl.float16)), 5_060_000),
    "histogram": (lambda t: ops.histogram(-t, [2, 5], True), [2, 3, 7]),
    "nll_loss": (lambda t: ops.nll_loss(-t, ints(LABELS), 0, log_prob=True), 6),
}

UPDATES = {
    "add_": (lambda t: ops.add_(t, 1), X + 1),
    "scaled_add_": (lambda t: ops.scaled_add_(t, t, b=floats(-3)), -2 * X),
    "increment_mod_": (lambda t: ops.increment_mod_(t, 1, 4), (X + 1) % 4),
    "exp_": (ops.exp_, np.exp(X)),
    "relu_": (lambda t: ops.relu_(ops.add_(t, -5)), np.maximum(X - 5, 0)),
    "gelu_": (ops.gelu_, GELU),
    "geluerf_": (ops.geluerf_, X * special.ndtr(X)),
    "swish_": (ops.swish_, X * special.expit(X)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_right_and_leave_the_input_alone(name):
    function, expected = RESULTS[name]
    (result,), variable = evaluate(function)
    assert_close(result, expected)
    assert_close(variable, X)


@pytest.mark.parametrize("name", UPDATES)
def test_in_place_ops_change_their_input(name):
    function, expected = UPDATES[name]
    (result,), variable = evaluate(function)
    assert_close(result, expected)
    assert_close(variable, expected)


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 2), ("sum", 1)])
def test_nll_loss_with_softmax_grad(reduction, divisor):
    (loss, dx), _ = evaluate(
        lambda t: ops.nll_loss_with_softmax_grad(floats(PROBABILITIES), ints(LABELS), 8, 0, reduction)
    )
    assert_close(loss, -np.log(PROBABILITIES[[0, 2], [3, 1]]).sum() / divisor)
    assert_close(dx, 8 * (PROBABILITIES - np.eye(4)[LABELS]) * [[1], [0], [1]] / divisor)


def gradient_of(function, t):
    graph = popxl.gir().create_graph(function, t)
    backward = popxl.transforms.autodiff(graph)
    call = ops.call_with_info(graph, t)
    return ops.call(backward.graph, floats(np.ones(t.shape)), inputs_dict=backward.inputs_dict(call))


def test_print_tensor_can_print_only_the_gradient(capsys):
    def function(x):
        return 3 * ops.print_tensor(x, "x", print_self=False, print_gradient=True, digits=2)

    evaluate(lambda t: gradient_of(function, floats([1, 2])))
    assert capsys.readouterr().err == "x_gradient: [3.0 3.0]\n"


def test_a_scale_out_of_range_stops_the_run():
    with pytest.raises(poplar_application_runtime_error, match=r"but it is -?40"):
        evaluate(lambda t: through_float8(t, 40))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda t: ops.cast(t, popxl.float8_143), TypeError, "Use pow2scale_cast_to_fp8"),
        (lambda t: ops.pow2scale_cast_to_fp8(t, ints(0), popxl.float16), TypeError, "needs float8_143 or float8_152"),
        (lambda t: ops.pow2scale_cast_from_fp8(t, ints(0), popxl.float16), TypeError, "needs float8_143"),
        (lambda t: ops.sum(t, 2), ValueError, "Axis 2 is out of range"),
        (lambda t: ops.maximum(), ValueError, "at least one tensor"),
        (lambda t: ops.nll_loss(t, ints(LABELS), reduction="max"), ValueError, "one of sum, mean, none"),
        (lambda t: ops.print_tensor(t, float_format="hex"), ValueError, "one of auto, fixed"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(function, error, message):
    with pytest.raises(error, match=message):
        evaluate(function)
