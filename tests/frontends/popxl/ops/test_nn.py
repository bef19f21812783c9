import numpy as np
import pytest
from popxl.ops.conv import PadType

import popxl
from popart import popart_exception, poplar_application_runtime_error
from popxl import ops
from tests.frontends.popxl.ops.evaluating import X, evaluate, floats, ints

LINE, TAPS = [[[1, 2, 3, 4]]], [[[1, 10]]]


def float8(values, dtype=popxl.float8_143):
    return ops.pow2scale_cast_to_fp8(floats(values), ints(0), dtype)


def halves(values):
    return popxl.constant(values, popxl.float16)


def norm(function, *arguments):
    return function(floats([[0, 4, 0, 4]]), floats([1, 2, 3, 4]), floats([0, 0, 0, 1]), *arguments)


RESULTS = {
    "matmul": (lambda t: ops.matmul(t, t.T, 0.5, partials_type=popxl.float16), X @ X.T),
    "operator": (lambda t: t @ floats([1, 0, 0, 1]), np.float32([3, 11, 19])),
    "wider output": (lambda t: ops.matmul(halves([2048, 1]), halves([1, 1]), None, popxl.float32), np.float32(2049)),
    "narrower output": (lambda t: ops.matmul(t, t.T, output_type=popxl.float16), np.float16(X @ X.T)),
    "matmul_pow2scaled": (
        lambda t: ops.matmul_pow2scaled(float8([[240, 240]]), float8([[512], [512]], popxl.float8_152), ints(-4)),
        np.float16([[15360]]),
    ),
    "conv": (lambda t: ops.conv(floats(LINE), floats(TAPS)), np.float32([[[21, 32, 43]]])),
    "strided": (lambda t: ops.conv(floats(LINE), floats(TAPS), [2], [1, 1], [2]), np.float32([[[20, 42]]])),
    "same": (lambda t: ops.conv(floats(LINE), floats(TAPS), pad_type="same_lower"), np.float32([[[10, 21, 32, 43]]])),
    "conv_pow2scaled": (
        lambda t: ops.conv_pow2scaled(float8(LINE), float8(TAPS), ints(1)),
        np.float16([[[42, 64, 86]]]),
    ),
    "conv_transpose": (
        lambda t: ops.conv_transpose(floats([[[1, 2]]]), floats(TAPS), [3], output_padding=[1]),
        np.float32([[[1, 10, 0, 2, 20, 0]]]),
    ),
    "conv_transpose_pow2scaled": (
        lambda t: ops.conv_transpose_pow2scaled(float8([[[1, 2]]]), float8(TAPS), ints(-1), output_shape=(1, 1, 2)),
        np.float16([[[0.5, 6]]]),
    ),
    "average_pool": (lambda t: ops.average_pool(floats(LINE), [2], [2], [1, 1]), np.float32([[[1, 2.5, 4]]])),
    "max_pool": (lambda t: ops.max_pool(floats(LINE), [3], [2], ceil_mode=True), np.float32([[[3, 4]]])),
    "a last window that starts in the padding": (
        lambda t: ops.average_pool(floats([[[1, 2, 3]]]), [2], [2], [1, 1], ceil_mode=True),
        np.float32([[[1, 2.5, 0]]]),
    ),
    "spread": (
        lambda t: ops.average_pool(floats(LINE), [4], [3], out_pads=[0, 1], in_dilations=[2]),
        np.float32([[[0.75, 1.75, 0]]]),
    ),
    "roi_align": (
        lambda t: ops.roi_align(t.reshape((1, 1, 3, 4)), floats([[0, 0, 4, 4]]), ints([0]), (1, 2), 0.5, 1),
        np.float32([[[[4.5, 5.5]]]]),
    ),
    "layer_norm": (lambda t: norm(ops.layer_norm, 12), np.float32([[-0.5, 1, -1.5, 3]])),
    "group_norm": (lambda t: norm(ops.group_norm, 2, 0), np.float32([[-1, 2, -3, 5]])),
    "batch_norm_inference": (
        lambda t: norm(ops.batch_norm_inference, floats([2, 2, 2, 0]), floats([3, 3, 3, 0]), 1),
        np.float32([[-1, 2, -3, 17]]),
    ),
}

REFUSED = [
    (lambda t: ops.matmul(t, t), popart_exception, "cannot multiply 3 x 4 by 3 x 4"),
    (lambda t: ops.matmul(t, t.T, partials_type="double"), ValueError, "Bad partials type 'double'"),
    (lambda t: ops.matmul(float8([1]), float8([1])), TypeError, "pow2scaled form"),
    (lambda t: ops.matmul_pow2scaled(t, t, ints(0)), TypeError, "lhs must be of type popxl.float8_143"),
    (lambda t: ops.conv_pow2scaled(float8(LINE), float8(TAPS), ints([0])), ValueError, "must be a scalar"),
    (lambda t: ops.conv_pow2scaled(float8(LINE), float8(TAPS), floats(0)), TypeError, "popxl.int32"),
    (lambda t: ops.conv_pow2scaled(float8(LINE), float8(TAPS), ints(32)), poplar_application_runtime_error, "is 32"),
    (lambda t: ops.conv(t, t), popart_exception, "at least one spatial axis"),
    (lambda t: ops.conv(floats(LINE), floats(TAPS), (2, 2)), popart_exception, "Length of strides vector 2"),
    (lambda t: ops.conv(floats(LINE), floats(TAPS), pad_type="same"), ValueError, ", ".join(PadType.__args__)),
    (lambda t: ops.max_pool(floats(LINE), [2], storage_order="C"), ValueError, "'row' or 'column'"),
    (lambda t: ops.layer_norm(t, floats([1, 2, 3]), floats([1, 2, 3])), popart_exception, r"must have shape \[4\]"),
]


@pytest.mark.parametrize(("function", "expected"), RESULTS.values(), ids=RESULTS)
def test_results(function, expected):
    (actual,), _ = evaluate(function)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("function", "error", "message"), REFUSED)
def test_bad_arguments_are_refused_with_their_cause(function, error, message):
    with pytest.raises(error, match=message):
        evaluate(function)


def test_tuning_options_are_noted_on_the_product_itself():
    ir = popxl.Ir()
    with ir.main_graph:
        ops.conv(floats(LINE), floats(TAPS), available_memory_proportions=[0.25], partials_types=["HALF"])
    noted = {node.op.name: node.notes for node in ir.main_graph._core.nodes if "partials_type" in node.notes}
    assert noted == {"Conv": {"available_memory_proportion": 0.25, "partials_type": "half"}}
