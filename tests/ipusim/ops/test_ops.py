import importlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ipusim.lowering import lower
from ipusim.op import OPS, Op, as_tuple, current_emitter
from ipusim.ops.cells import Cells, CellsGrad
from ipusim.ops.collective import Collective
from ipusim.ops.transfer import RemoteOp, StreamOp
from ipusim.types import BFLOAT16, is_float
from ipusim.value import constant, zeros_like
from poprep.compiler.autodiff import backpropagate
from tests.running import assert_same_bits, build, run, types_of

CASES = [
    pytest.param(case, id=f"{path.stem.removeprefix('cases_')}-{case}")
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in importlib.import_module(f"tests.ipusim.ops.{path.stem}").CASES
]


def draw(case, rows=3):
    rng = np.random.default_rng(0)
    return [spec.rows(rows, rng) for spec in case.specs]


def weighting(y):
    return np.random.default_rng(y.shape).uniform(0.5, 1.5, y.shape).astype(y.dtype)


def varying(case):
    return [
        i for i, spec in enumerate(case.specs) if case.gradient and spec.differentiable and spec.dtype == np.float32
    ]


def with_gradients(case):
    """The case's outputs, then the gradients of a weighted sum of them."""

    def function(*inputs):
        graph, outputs = current_emitter(), case.apply(*inputs)
        nodes, wanted = graph.schedule(), [inputs[i] for i in varying(case)]
        found = backpropagate(nodes, {y: constant(weighting(y)) for y in outputs if is_float(y.dtype)}, wanted, graph)
        return *outputs, *(found.get(x) or zeros_like(x) for x in wanted)

    return function


@pytest.mark.parametrize("case", [case for case in CASES if case.values[0].oracle])
def test_each_replica_matches_the_oracle(case):
    inputs = draw(case)
    outputs = run(case.apply, inputs, replicas=3)
    for replica in range(3):
        expected = as_tuple(case.oracle(*(x[replica, ...] for x in inputs)))
        for output, wanted in zip(outputs, map(np.asarray, expected), strict=True):
            assert output.shape[1:] == wanted.shape
            assert output.dtype.kind.replace("u", "i") == wanted.dtype.kind.replace("u", "i")
            actual = output[replica].astype(np.float64)
            np.testing.assert_allclose(actual, wanted.astype(np.float64), rtol=case.tolerance, atol=case.tolerance)


@pytest.mark.parametrize("case", [case for case in CASES if varying(case.values[0])])
def test_gradient_matches_finite_differences(case):
    inputs = [x.astype(np.float64) if x.dtype == np.float32 else x for x in draw(case, rows=1)]
    gradients = run(with_gradients(case), inputs)[-len(varying(case)) :]
    rng, step = np.random.default_rng(1), 1e-6
    for index, gradient in zip(varying(case), gradients):
        direction = rng.standard_normal(gradient.shape)
        moved = np.concatenate([inputs[index] + step * direction, inputs[index] - step * direction])
        outputs = run(case.apply, [*inputs[:index], moved, *inputs[index + 1 :]])
        slope = sum((weighting(y[0, ...]) * (y[0] - y[1])).sum() for y in outputs if is_float(y.dtype)) / (2 * step)
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-4, abs=1e-6), f"input {index}"


@pytest.mark.parametrize("case", CASES)
def test_bits_do_not_depend_on_the_other_replicas(case):
    function, inputs = with_gradients(case), draw(case)
    for shared in (None, *range(len(inputs))):
        given = [x[:1] if index == shared else x for index, x in enumerate(inputs)]
        together = run(function, given, replicas=3)
        for rows in (slice(0, 2), slice(2, 3)):
            apart = run(function, [x if len(x) == 1 else x[rows] for x in given], replicas=rows.stop - rows.start)
            for some, everyone in zip(apart, together, strict=True):
                assert_same_bits(some, everyone[rows])


@pytest.mark.parametrize("case", [case for case in CASES if any(x.dtype == np.float32 for x in case.values[0].specs)])
def test_bfloat16_follows_float32_in_values_and_gradients(case):
    drawn = draw(case, rows=1)
    narrow = [x.astype(BFLOAT16) if x.dtype == np.float32 else x for x in drawn]
    wide = [x.astype(original.dtype) for x, original in zip(narrow, drawn)]
    for actual, expected in zip(run(with_gradients(case), narrow), run(with_gradients(case), wide), strict=True):
        scale = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), atol=0.03 * scale)


def test_every_op_with_a_kernel_has_a_row():
    covered = set()
    for case in (parameter.values[0] for parameter in CASES):
        ir = build(with_gradients(case), types_of(draw(case, rows=1)), 1)
        covered |= {type(instruction.op) for instruction in lower(ir).entries["main"].region.walk()}
    ours = [op for op in OPS.values() if op.__module__.startswith("ipusim.ops.")]
    # The engine runs these itself, and has tests for them. Ops with effects have tests of their own too.
    computing = [op for op in ours if not issubclass(op, Collective | RemoteOp | StreamOp) and op.effect is None]
    with_kernel = {op for op in computing if op.run is not Op.run or op.run_row is not Op.run_row}
    covered |= {Cells, CellsGrad}  # They take no float64, so test_compiled_ops.py holds them against Recurrence.
    assert sorted(op.__name__ for op in with_kernel - covered) == []


def test_no_two_ops_share_a_name():
    def descendants(op):
        return {found for child in op.__subclasses__() for found in (child, *descendants(child))}

    names = Counter(op.__name__ for op in descendants(Op) if op.__module__.startswith(("ipusim.", "poprep.", "popxl.")))
    assert [name for name, count in names.items() if count > 1] == []
