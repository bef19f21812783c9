from collections import Counter

import numpy as np
import pytest

from ipusim.engine import Engine
from ipusim.lowering import lower
from ipusim.ops.activation import Relu
from ipusim.ops.control import Loop
from ipusim.ops.elementwise import Exp, Maximum, Sqrt, where
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Transpose, reduce_sum
from ipusim.passes import optimise
from tests.running import assert_same_bits, build, run, run_once, subgraph, types_of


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
        y = Exp()((shared * 2 + 1) * x + bias).astype(np.float32) / 3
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
