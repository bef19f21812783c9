from collections import Counter

import numpy as np
import pytest

from ipusim.engine import Engine
from ipusim.lowering import lower
from ipusim.ops.activation import Relu, Tanh
from ipusim.ops.collective import AllReduce
from ipusim.ops.control import Loop
from ipusim.ops.convolution import conv
from ipusim.ops.elementwise import Exp, Maximum, Sqrt, where
from ipusim.ops.indexing import gather_elements, scatter_elements
from ipusim.ops.matmul import MatMul
from ipusim.ops.padding import pad
from ipusim.ops.random import dropout
from ipusim.ops.ranges import in_range
from ipusim.ops.shape import Detach, Transpose, broadcast_to, reduce_sum
from ipusim.ops.slicing import Concat, trim
from ipusim.ops.softmax import Softmax
from ipusim.ops.windows import Sliding
from ipusim.passes import optimise, recomputing, strips
from ipusim.passes.deferral import deferred_slots
from ipusim.site import Site
from ipusim.value import constant, full
from poprep.compiler.autodiff import backpropagate
from poprep_collectives import Grouping, Operator
from tests.running import assert_same_bits, build, run, run_on_layout, run_once, subgraph, types_of


def optimised(function, inputs):
    return optimise(lower(build(function, types_of(inputs), 2)), fuse=False).entries["main"].region


def op_counts(region):
    return Counter(instruction.op.name for instruction in region.walk())


def test_transposes_cancel_across_elementwise_ops_and_sums(rng):
    def program(x, bias):
        y = Exp()(Transpose((2, 0, 1))(x) + bias)
        return Transpose((1, 2, 0))(y), reduce_sum(y, (1, 2))

    x, bias = inputs = [rng.random((2, 3, 4, 5)), rng.random((2, 5, 1, 1))]
    assert "Transpose" not in op_counts(optimised(program, inputs))
    y, total = run(program, inputs)
    np.testing.assert_allclose(y, np.exp(x + bias.reshape(2, 1, 1, 5)))
    np.testing.assert_allclose(total, y.sum((1, 2)))


def test_transposes_become_flags_of_a_product(rng):
    def program(a, b):
        swap = Transpose((1, 0))
        return swap(MatMul()(swap(a), b))

    a, b = inputs = [rng.random((2, 3, 4)), rng.random((2, 3, 5))]
    assert "Transpose" not in op_counts(optimised(program, inputs))
    np.testing.assert_allclose(run(program, inputs)[0], b.mT @ a)


def test_repeated_work_is_done_once_but_zeros_keep_their_signs():
    def program(x):
        return Exp()(x) * 0.0, Exp()(x) * -0.0

    inputs = [np.ones((2, 1))]
    assert op_counts(optimised(program, inputs))["Exp"] == 1
    assert [np.signbit(y).all() for y in run(program, inputs)] == [False, True]


def test_invariant_work_leaves_a_loop():
    def program(x):
        return Loop(subgraph(lambda y, x: y + Sqrt()(x), x, x), 3)(x, x)

    inputs = [np.array([4.0, 9.0])]
    (loop,) = (instruction for instruction in optimised(program, inputs).instructions if instruction.regions)
    assert op_counts(loop) == {"Repeat": 1, "Add": 1}
    assert run(program, inputs)[0].tolist() == [10, 18]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(), (3, 5), (3, 70_001), (700, 300)])
def test_fusing_a_chain_changes_no_bit(dtype, shape, rng):
    def program(shared, x, bias):
        y = Exp()(Tanh()((shared * 2 + 1) * x + bias)).astype(np.float32) / 3
        return where(x > 0.5, Maximum()(y, Sqrt()(y)), y * y).astype(dtype) - shared

    inputs = [rng.random(size).astype(dtype) for size in ((1, *shape), (3, *shape), (3, *shape[-1:]))]
    lowered = lower(build(program, types_of(inputs), 3))
    fused, unfused = Engine(lowered), Engine(lowered, observer=lambda *seen: None)
    assert "Chain" in op_counts(fused.program.entries["main"].region)
    assert_same_bits(run_once(fused, inputs)[0], run_once(unfused, inputs)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("length", [3, 150])
def test_compiling_a_chain_changes_no_bit(dtype, length, rng):
    def program(x, bias, scale):
        for _ in range(length):
            x = (Relu()(x * scale + bias).astype(np.float32) / 3).astype(dtype) - 0.1
        return Sqrt()(x)

    inputs = [rng.uniform(2.5, 3, shape).astype(dtype) for shape in ((3, 301, 67), (1, 67), (3, 301, 1))]
    inputs[0][:, 0, :5] = np.inf, np.nan, -0.0, 60_000, -7
    lowered = lower(build(program, types_of(inputs), 3))
    fused, unfused = Engine(lowered), Engine(lowered, observer=lambda *seen: None)
    assert "CompiledChain" in op_counts(fused.program.entries["main"].region)
    assert_same_bits(run_once(fused, inputs)[0], run_once(unfused, inputs)[0])


def with_gradients(forward):
    """Return the function of the inputs that gives the result, and the gradients of half its squares' sum."""

    def program(*inputs):
        y = forward(*inputs)
        gradients = backpropagate(y.graph.schedule(), {y: y}, inputs, y.graph)
        return y, *(gradients[x] for x in inputs if x in gradients)

    return program


def test_slices_and_their_gradients_need_no_transposes_and_no_zeros(rng):
    def rotated(x):
        heads = Transpose((1, 0, 2))(x)
        return Transpose((1, 0, 2))(Concat(2)(-trim(heads, 2, 2, 5), trim(heads, 2, 0, 2)))

    inputs = [rng.random((2, 3, 4, 5))]
    assert {"Transpose", "Padded", "UpdateSlice", "Add"}.isdisjoint(
        op_counts(optimised(with_gradients(rotated), inputs))
    )
    y, dx = run(with_gradients(rotated), inputs)
    np.testing.assert_array_equal(y, np.concatenate([-inputs[0][..., 2:], inputs[0][..., :2]], -1))
    np.testing.assert_array_equal(dx, inputs[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_padding_a_transposed_tensor(dtype, rng):
    def program(x):
        return Transpose((1, 2, 0))(pad(Transpose((2, 0, 1))(x), [(0, 0), (1, 2), (3, 0)], value=-2))

    inputs = [rng.random((2, 30, 20, 40)).astype(dtype)]
    assert op_counts(optimised(program, inputs)).keys() == {"Full", "HostLoad", "Padded", "HostStore"}
    np.testing.assert_array_equal(
        run(program, inputs)[0], np.pad(inputs[0], [(0, 0), (1, 2), (3, 0), (0, 0)], constant_values=-2)
    )


def test_an_expanded_index_moves_whole_lines(rng):
    def program(indices, x):
        expanded = in_range(broadcast_to(indices.reshape((3, 6, 1)), (3, 6, 4)), 5)
        total = scatter_elements(full((3, 5, 4), x.dtype, 0), expanded, x, 1, "add")
        return total, gather_elements(total, expanded, 1)

    indices, x = inputs = [rng.integers(5, size=(2, 3, 6)), rng.random((2, 3, 6, 4))]
    assert {"Transpose", "BroadcastTo", "Scatter"}.isdisjoint(op_counts(optimised(program, inputs)))
    total, picked = run(program, inputs)
    np.testing.assert_allclose(total, np.eye(5)[indices].mT @ x)
    np.testing.assert_array_equal(picked, np.take_along_axis(total, indices[..., None], 2))


def test_comparisons_and_masks_join_a_compiled_chain(rng):
    def program(x, mask):
        return where(mask, where(x > 0, x * 2, x), 0), where(mask, x, -np.inf)

    x, mask = inputs = [rng.standard_normal((2, 200, 100), np.float32), rng.random((2, 100)) > 0.5]
    region = optimise(lower(build(program, types_of(inputs), 2))).entries["main"].region
    assert op_counts(region)["CompiledChain"] == 2 and op_counts(region)["Cast"] == 1
    y, z = run(program, inputs)
    assert_same_bits(y, np.where(mask[:, None], np.where(x > 0, x * 2, x), 0))
    assert_same_bits(z, np.where(mask[:, None], x, -np.inf))


def attention(q, k, v, bias, seed):
    (_, heads, length, width), keys = q.shape, k.shape[2]
    scores = MatMul(transpose_b=True)(q.reshape((2 * heads, length, width)), k.reshape((2 * heads, keys, width)))
    rows, columns = (constant(np.arange(n, dtype=np.float32)) for n in (length, keys))
    allowed = columns < rows.reshape((length, 1)) + 9
    weights = Softmax(3)(where(allowed, scores.reshape((2, heads, length, keys)) + Detach()(bias), -np.inf))
    return MatMul()(dropout(weights, seed, 0.25)[0], v)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_attention_in_strips_gives_the_results_of_whole_scores(dtype, tolerance, rng, monkeypatch):
    shapes = [(2, 2, 2, 530, 8), (2, 2, 2, 512, 8), (1, 2, 2, 512, 8), (2, 2, 1, 1, 512)]
    inputs = [*(rng.standard_normal(shape).astype(dtype) for shape in shapes), np.uint32([[1, 2], [3, 4]])]
    program = with_gradients(attention)
    expected = run(program, inputs)
    monkeypatch.setattr(strips, "_FEWEST_SCORES", 1 << 18)
    region = optimised(program, inputs)
    assert op_counts(region)["Strips"] == 2
    assert max(y.type.size for x in region.instructions for y in x.outputs) < 530 * 512
    results = run(program, inputs)
    for result, whole, spread in zip(
        results, expected, run_on_layout(program, inputs, ranks=2, threads=3), strict=True
    ):
        np.testing.assert_allclose(result, whole, atol=tolerance * np.abs(whole).max(), rtol=0)
        assert_same_bits(result, spread)


def test_scores_that_the_program_returns_stay_whole(rng):
    def program(q, k):
        weights = Softmax(1)(MatMul(transpose_b=True)(q, k))
        return MatMul()(weights, k), weights

    inputs = [rng.standard_normal((1, 1024, 8), np.float32) for _ in range(2)]
    assert op_counts(optimised(lambda q, k: program(q, k)[0], inputs))["Strips"] == 1
    assert "Strips" not in op_counts(optimised(program, inputs))


def test_scores_whose_bias_learns_stay_whole(rng):
    def attend(q, k, bias):
        return MatMul()(Softmax(1)(MatMul(transpose_b=True)(q, k) + bias), k)

    def largest_result(function):
        region = optimised(with_gradients(function), inputs)
        return max(y.type.size for x in region.instructions if x.op.name != "HostLoad" for y in x.outputs)

    inputs = [rng.standard_normal((1, 1024, width), np.float32) for width in (8, 8, 1024)]
    assert largest_result(lambda q, k, bias: attend(q, k, Detach()(bias))) < 1024 * 1024 == largest_result(attend)


@pytest.mark.parametrize("sliding", [Sliding(pads=[1] * 4), Sliding([2, 1], [1, 2], [0, 2, 1, 1])], ids=str)
def test_the_filter_gradient_of_few_pixels_is_a_product_that_can_be_deferred(sliding, rng):
    def program(x, w):
        _, _, dw = with_gradients(lambda x, w: conv(x, w, None, sliding))(x, w)
        return AllReduce(Grouping.strided(2), Operator.ADD)(dw)

    inputs = [rng.standard_normal(shape, np.float32) for shape in [(2, 2, 70, 3, 4), (1, 90, 70, 3, 2)]]
    region = optimised(program, inputs)
    assert "ConvFilterGrad" not in op_counts(region) and deferred_slots([region])
    (result,), (exact,) = run(program, inputs), run(program, [x.astype(np.float64) for x in inputs])
    np.testing.assert_allclose(result, exact, atol=1e-5 * np.abs(exact).max())
    assert_same_bits(result, run_on_layout(program, inputs, ranks=2)[0])


def most_alive(region):
    last_use = {x: time for time, instruction in enumerate(region.instructions) for x in instruction.inputs}
    made = [(time, y) for time, instruction in enumerate(region.instructions) for y in instruction.outputs]
    return max(sum(y.type.size for start, y in made if start <= time < last_use.get(y, 0)) for time, _ in made)


def test_recomputation_frees_activations_and_changes_no_bit(rng, monkeypatch):
    def layers(x):
        for _ in range(6):
            with x.graph.building(Site(recompute=True)):
                for _ in range(5):
                    x = Tanh()(x)
            x = x * 2
        return x

    program, inputs = with_gradients(layers), [rng.standard_normal((2, 1000), np.float32)]
    kept, expected = most_alive(optimised(program, inputs)), run(program, inputs)
    monkeypatch.setattr(recomputing, "_FEWEST_BYTES", 1000)
    assert most_alive(optimised(program, inputs)) < kept / 2
    for result, whole in zip(run(program, inputs), expected):
        assert_same_bits(result, whole)
