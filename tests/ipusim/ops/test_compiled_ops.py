"""Ops that are large enough to be compiled, against the same ops in float64, which never are."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ipusim.eager import evaluate
from ipusim.kernels import contraction, winograd
from ipusim.ops.cells import Cells
from ipusim.ops.convolution import Conv, ConvFilterGrad, ConvTranspose
from ipusim.ops.gather import ScatterSum
from ipusim.ops.matmul import MatMul
from ipusim.ops.normalization import Normalize, NormalizeGrad
from ipusim.ops.recurrent import GATES, Recurrence
from ipusim.ops.reduction import ReduceMean
from ipusim.ops.shape import BroadcastTo, ReduceSum, Transpose
from ipusim.ops.slicing import Concat, Slice
from ipusim.ops.softmax import LogSoftmax, LogSoftmaxGrad, Softmax, SoftmaxGrad
from ipusim.ops.windows import Sliding
from ipusim.types import FLOAT32, TensorType
from poprep.compiler.autodiff import backpropagate
from poprep.compiler.layers import unroll
from tests.running import run


def assert_matches_float64(op, inputs, tolerance=1e-5):
    inputs = [x.astype(np.float32) for x in inputs]
    assert op.is_compiled(*(TensorType(x.shape, FLOAT32) for x in inputs))
    for result, expected in zip(evaluate(op, inputs), evaluate(op, [x.astype(float) for x in inputs]), strict=True):
        np.testing.assert_allclose(result, expected, atol=tolerance * np.nanmax(np.abs(expected)), rtol=0)


def assert_convolutions_match(window, groups, x, w, tolerance):
    rng, (*kernel, inputs, outputs) = np.random.default_rng(0), w
    dy, back = (x[0], *window.positions, outputs), (*kernel, outputs // groups, inputs * groups)
    for kind, shapes in [(Conv, [x, w]), (ConvTranspose, [dy, back]), (ConvFilterGrad, [x, dy])]:
        assert_matches_float64(kind(window, groups), [rng.integers(-9, 9, shape) for shape in shapes], tolerance)


axes = st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 2), st.integers(-1, 5), st.integers(-1, 5))


@given(st.lists(axes, min_size=1, max_size=3), st.integers(1, 3), st.sampled_from([2, 37]), st.sampled_from([1, 70]))
def test_convolutions_of_any_geometry(axes, groups, inputs, outputs):
    kernel, strides, dilations, before, after = zip(*axes)
    assume(len(axes) < 3 or inputs * outputs < 100)
    size = (11, 9, 10)[: len(axes)]
    window, _ = Sliding(strides, dilations, before + after).over(size, kernel)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contraction, "_COMPILED_PRODUCTS", 1)
        assert_convolutions_match(window, groups, (2, *size, groups * inputs), (*kernel, inputs, groups * outputs), 0)


@given(st.lists(axes, min_size=1, max_size=2), st.sampled_from([2, 16, 37]))
def test_depthwise_convolutions_of_any_geometry(axes, channels):
    kernel, strides, dilations, before, after = zip(*axes)
    size = (23, 19)[: len(axes)]
    window, _ = Sliding(strides, dilations, before + after).over(size, kernel)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contraction, "_COMPILED_PRODUCTS", 1)
        assert_convolutions_match(window, channels, (2, *size, channels), (*kernel, 1, channels), 0)


@pytest.mark.parametrize(("lines", "pad", "stride"), [(16, 1, 1), (17, 0, 2), (21, 2, 1), (24, -1, 3)])
def test_winograd_with_lines_that_do_not_fill_its_tiles(lines, pad, stride):
    window, _ = Sliding([1, stride], pads=[pad, 1, pad, 0]).over((lines, 33), (3, 2))
    assert winograd.pays(window, 1, 3, 35, 67)
    assert_convolutions_match(window, 1, (3, lines, 33, 35), (3, 2, 35, 67), 3e-6)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=2)))
def test_products_whose_batches_broadcast(flags, rng):
    assert_matches_float64(MatMul(*flags), [rng.standard_normal(s) for s in [(3, 1, 41, 41), (5, 41, 41)]])


@pytest.mark.parametrize("length", [16, 19, 1001])
def test_a_softmax_with_masks_and_faults(length, rng):
    x = rng.standard_normal((1100, length)) * 20
    x[0, 1:], x[1], x[2, -1], x[3, 0], x[4] = -np.inf, -np.inf, np.nan, np.inf, 1e30
    assert_matches_float64(Softmax(1), [x])
    assert_matches_float64(LogSoftmax(1), [np.where(np.isinf(x), 0, x)])
    assert_matches_float64(LogSoftmaxGrad(1), [rng.standard_normal(x.shape), -9 * rng.random(x.shape)])
    assert_matches_float64(SoftmaxGrad(1), [rng.standard_normal(x.shape), rng.random(x.shape)])


@pytest.mark.parametrize(("shape", "axes"), [((1100, 17), (1,)), ((5, 7, 31, 33), (2, 3)), ((20_000,), (0,))])
def test_a_layer_norm_of_values_far_from_zero(shape, axes, rng):
    x, dy = rng.standard_normal((2, *shape)) + 100
    scale, bias = rng.standard_normal((2, *shape[axes[0] :]))
    assert_matches_float64(Normalize(axes, 1e-5), [x, scale, bias])
    statistics = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    assert_matches_float64(NormalizeGrad(axes, 1e-5), [dy - 100, x, scale, *statistics])


@pytest.mark.parametrize("shape", [(1100, 17), (3, 7, 5, 160), (70, 70, 19), (2, 9000)])
def test_a_batch_norm_of_values_far_from_zero(shape, rng):
    (x, dy), axes = rng.standard_normal((2, *shape)) + 100, tuple(range(len(shape) - 1))
    scale, bias = rng.standard_normal((2, shape[-1]))
    assert_matches_float64(Normalize(axes, 1e-1), [x, scale, bias], 1e-4)
    statistics = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    assert_matches_float64(NormalizeGrad(axes, 1e-1), [dy - 100, x, scale, *statistics])


@pytest.mark.parametrize("axes", [(), (0,), (0, 1), (2,), (1, 2)])
def test_a_sum_over_leading_or_last_axes(axes, rng):
    assert_matches_float64(ReduceSum(axes), [rng.integers(-9, 9, (29, 31, 37))], 0)
    if 2 in axes:
        assert_matches_float64(ReduceMean(axes), [rng.standard_normal((29, 31, 37))])


def test_ops_that_only_copy(rng):
    x, spans = rng.integers(-999, 999, (40, 30, 50)), ((1, 40, 1), (29, -1, -1), (3, 44, 1))
    for op in (Transpose((1, 0, 2)), Transpose((2, 0, 1)), Slice(spans), BroadcastTo((2, 40, 30, 50))):
        assert_matches_float64(op, [x], 0)
    assert_matches_float64(Concat(2), [x, x[..., :17]], 0)


def test_scattered_lines_are_added_in_order(rng):
    indices, updates = rng.integers(-2, 40, 900), rng.standard_normal((900, 37), np.float32)
    expected = np.zeros((41, 37), np.float32)
    np.add.at(expected, np.where(indices > 36, 40, indices % 37), updates)
    np.testing.assert_array_equal(evaluate(ScatterSum(0, (37, 37)), [indices, updates])[0], expected[:37])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cell", "hidden"), [("LSTM", 64), ("LSTM", 21), ("GRU", 64), ("GRU", 21)])
def test_compiled_cells_have_the_values_and_gradients_of_the_general_ones(cell, hidden, reverse, rng):
    names = ("Sigmoid", "Tanh", "Tanh")[: 2 + (cell == "LSTM")]
    op = Recurrence(cell, tuple((name, 0.0, 0.0) for name in names), reverse, linear_before_reset=True)

    def layer(*inputs):
        outputs, last = unroll(op, *inputs[:4], inner_bias=inputs[4])
        graph = outputs.graph
        assert any(isinstance(node.op, Cells) for node in graph.nodes) == (outputs.dtype == FLOAT32)
        gradients = backpropagate(graph.schedule(), {outputs: outputs, last: last * 3}, inputs, graph)
        return outputs, last, *(gradients[x] for x in inputs)

    width = GATES[cell] * hidden
    shapes = [(3, 30, 9, width), (1, hidden, width), (3, len(names) - 1, 9, hidden), (1, width), (1, width)]
    inputs = [(rng.standard_normal(shape) / (8 if len(shape) == 3 else 1)).astype(np.float32) for shape in shapes]
    results = run(layer, inputs)
    for result, expected, alone in zip(
        results, run(layer, [x.astype(float) for x in inputs]), run(layer, [x[-1:] for x in inputs])
    ):
        np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)
        np.testing.assert_array_equal(result[-1:], alone)


def test_a_subclass_with_its_own_kernel_is_not_compiled():
    class Unchanged(Softmax, abstract=True):
        def compute(self, axis, x):
            return x

    class Zero(MatMul, abstract=True):
        def run(self, a, b):
            return a * 0

    square = TensorType((200, 200), FLOAT32)
    assert Softmax(1).is_compiled(square) and not Unchanged(1).is_compiled(square)
    assert MatMul().is_compiled(square, square) and not Zero().is_compiled(square, square)
