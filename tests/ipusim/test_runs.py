"""Replayed runs of compiled ops give the bits of the same ops run one by one, for one replica at a time."""

import itertools
import operator

import numpy as np
import pytest

from ipusim import kernels
from ipusim.engine import Engine, blocks, runs, segments
from ipusim.kernels.routines import Routine
from ipusim.lowering import lower
from ipusim.op import Op, current_emitter
from ipusim.ops.activation import Relu
from ipusim.ops.collective import AllReduce
from ipusim.ops.convolution import conv
from ipusim.ops.gelu import Gelu
from ipusim.ops.matmul import matmul
from ipusim.ops.normalization import layer_norm
from ipusim.ops.shape import Transpose
from ipusim.ops.slicing import Concat, trim
from ipusim.ops.softmax import Softmax
from ipusim.ops.windows import Sliding
from poprep.compiler.autodiff import backpropagate
from poprep_collectives import Grouping, Operator
from tests.ipusim.ops.test_ops import CASES, draw, with_gradients
from tests.running import assert_same_bits, build, run, run_on_layout, run_once, types_of


def attention(x, w, bias):
    q = Transpose((1, 0, 2))(Gelu()(matmul(x, w) + bias).reshape((130, 4, 33)))
    mixed = matmul(Softmax(2)(matmul(q, Transpose((0, 2, 1))(q)) * 0.1), q)
    return layer_norm(Transpose((1, 0, 2))(mixed).reshape(x.shape) + x, bias, bias, 1, 1e-5)[0]


def convolutions(x, first, second):
    y = Relu()(conv(x, first, None, Sliding(pads=[1] * 4)))
    return conv(y, second, None, Sliding([3, 2], pads=[0, 1, 2, -1]))


MODELS = {
    attention: [(130, 132), (132, 132), (132,)],
    convolutions: [(2, 33, 19, 17), (35, 33, 3, 3), (66, 35, 2, 3)],
}


@pytest.fixture
def late_replays(monkeypatch):
    calls, replay = [], Routine.__call__
    monkeypatch.setattr(Routine, "__call__", lambda self, arguments: calls.append(self) or replay(self, arguments))
    return calls


@pytest.fixture
def replays(late_replays, monkeypatch):
    """Record each run at its first use."""
    monkeypatch.setattr(runs, "_patience", lambda steps: 0)
    return late_replays


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("case", CASES)
def test_each_op_has_the_same_bits_in_a_routine(case, dtype, monkeypatch):
    drawn = [x.astype(dtype) if x.dtype == np.float32 else x for x in draw(case)]
    inputs = [x[:1] if index == 1 else x for index, x in enumerate(drawn)]

    def alone(steps, keep):
        return [runs._Run([x], x.outputs, patience=0).step if runs.is_compiled(x) else x for x in steps]

    expected = run(with_gradients(case), inputs, replicas=3)
    monkeypatch.setattr(segments, "join_runs", alone)
    for result, wanted in zip(run(with_gradients(case), inputs, replicas=3), expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize(("width", "first_replay"), [(6, 9), (1200, 2)])
def test_small_ops_join_a_routine_once_they_have_run_often(width, first_replay, late_replays, monkeypatch, rng):
    def rotated(x, scale):
        turned = Concat(1)(-trim(x, 1, width // 2, width), trim(x, 1, 0, width // 2))
        return Transpose((1, 0))(turned * scale**scale)

    inputs = [rng.standard_normal((3, 5, width), np.float32), rng.random(1, np.float32)]
    engine = Engine(lower(build(rotated, types_of(inputs), 3)))
    monkeypatch.setattr(runs, "_STEPS_FOR_COMPILING", 4 * len(engine.program.entries["main"].region.instructions))
    (expected,) = run_once(engine, inputs)
    for number in range(2, 11):
        assert_same_bits(run_once(engine, inputs)[0], expected)
        assert len(late_replays) == max(0, number + 1 - first_replay)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
@pytest.mark.parametrize(("replicas", "grouped"), [(8, False), (6, False), (8, True)])
def test_a_training_step_has_the_bits_of_its_separate_ops(model, dtype, replicas, grouped, replays, monkeypatch, rng):
    recorded, record = [], Routine.__init__
    monkeypatch.setattr(Routine, "__init__", lambda self, *rest: recorded.append(self) or record(self, *rest))

    def step(x, *weights):
        graph = current_emitter()
        if grouped:  # Pairs of replicas then share their weights.
            weights = [AllReduce(Grouping.strided(replicas, 1, 2), Operator.MAX)(w) for w in weights]
        y = model(x, *weights)
        found = backpropagate(graph.schedule(), {y: y}, [x, *weights], graph)
        return y, found[x], *(AllReduce(Grouping.strided(replicas), Operator.MEAN)(found[w]) for w in weights)

    rows = [replicas, *[replicas if grouped else 1] * 2]
    inputs = [rng.normal(0, 0.1, (count, *shape)).astype(dtype) for count, shape in zip(rows, MODELS[model])]
    separate = Engine(lower(build(step, types_of(inputs), replicas)), observer=lambda *seen: None)
    expected = run_once(separate, inputs)
    assert not replays and all(np.isfinite(x).all() and x.any() for x in expected)
    for ranks, threads, block_bytes in [(1, 1, 1), (1, 1, 1 << 40), (1, 2, 1 << 22), (2, 1, 1 << 21), (2, 3, 1 << 40)]:
        for result, wanted in zip(run_on_layout(step, inputs, ranks, threads, block_bytes), expected, strict=True):
            assert_same_bits(result, wanted)
    assert replays and all(routine.has_declared_constants for routine in recorded)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("places", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_a_product_absorbs_transposes_without_changing_a_bit(order, places, rng):
    def program(a, b):
        a, b = (Transpose(order)(x) if place in places else x for place, x in enumerate((a, b)))
        return Transpose(order)(matmul(a, b)) if 2 in places else matmul(a, b)

    a, b = operands = [rng.standard_normal((2, *shape), np.float32) for shape in [(5, 49, 50), (5, 50, 51)]]
    undone = (0, *np.argsort(order) + 1)
    inputs = [x.transpose(undone).copy() if place in places else x for place, x in enumerate(operands)]
    lowered = lower(build(program, types_of(inputs), 2))
    fused, separate = Engine(lowered), Engine(lowered, observer=lambda *seen: None)
    (result,) = run_once(fused, inputs)
    assert_same_bits(result, run_once(separate, inputs)[0])
    np.testing.assert_allclose(result.transpose(undone) if 2 in places else result, a @ b, atol=1e-4)
    if order == (1, 0, 2):
        assert "Transpose" not in [instruction.op.name for instruction in fused.program.entries["main"].region.walk()]


def test_the_updates_of_large_and_small_weights_are_one_run(replays, monkeypatch, rng):
    def updates(step, *weights):
        return [w - w * w / (1 - step.lift(beta) ** step) for beta, w in zip((0.5, 0.25, 0.125), weights)]

    monkeypatch.setenv("POPREP_THREADS", "2")
    step, *weights = inputs = [np.float32([2]), *(rng.random((1, n), np.float32) for n in (20_000, 40, 30_000))]
    for result, w, beta in zip(run(updates, inputs), weights, (0.5, 0.25, 0.125), strict=True):
        assert_same_bits(result, w - w * w / (1 - beta**step))
    assert len(replays) == 1


@pytest.mark.parametrize("block_bytes", [1 << 20, 1 << 40])
def test_an_observer_sees_each_op_with_its_own_results_and_no_partial_sum(block_bytes, monkeypatch):
    def program(x):
        return AllReduce(Grouping.strided(8), Operator.ADD)(
            Softmax(1)(matmul(x, x.reshape((200, 100)))).reshape((10_000,))
        )

    def observer(instruction, team, inputs, outputs):
        if outputs:
            seen.add((instruction.op.name, *(x.data.shape[1:] for x in outputs)))

    monkeypatch.setenv("POPREP_THREADS", "1")
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", block_bytes)
    inputs, seen = [np.ones((8, 100, 200), np.float32)], set()
    run_once(Engine(lower(build(program, types_of(inputs), 8)), observer=observer), inputs)
    assert {entry for entry in seen if entry[0] not in ("HostLoad", "HostStore", "Full")} == {
        ("Reshape", (200, 100)),
        ("MatMul", (100, 100)),
        ("Softmax", (100, 100)),
        ("Reshape", (10_000,)),
        ("AllReduce", (10_000,)),
    }


def test_an_op_that_copies_with_numpy_despite_its_promise_is_not_replayed(replays, rng):
    class Mirror(Op, abstract=True):
        def infer(self, x):
            return x

        def is_compiled(self, x):
            return True

        def run(self, x):
            return kernels.evaluate(operator.neg, np.ascontiguousarray(x[..., ::-1]))

    x = rng.standard_normal((1, 130, 132), np.float32)
    (softmax,) = run(Softmax(1), [x])
    (result,) = run(lambda x: Mirror()(Softmax(1)(x)), [x])
    assert_same_bits(result, -softmax[..., ::-1])
    assert not replays
