import inspect
import itertools

import numpy as np
import pytest
from scipy.special import expit

from ipusim.kernels import copied
from ipusim.kernels.formulas import Lanes, assign, evaluate, for_each_line
from ipusim.op import OPS
from ipusim.ops.arithmetic import Clip, ScalarPow
from ipusim.ops.elementwise import Cast, Elementwise, Masked, Where
from ipusim.types import FLOAT32
from tests.running import assert_same_bits

SPECIAL = np.float32([0, -0.0, 1, -1.5, 1e-45, -1e-40, 3e38, -3e38, 65504, 1e-8, np.inf, -np.inf, np.nan])
WITH_FORMULA = [op for op in (*OPS.values(), ScalarPow) if issubclass(op, Elementwise) and "formula" in vars(op)]


def test_the_sigmoid_is_accurate_over_the_whole_range():
    x = np.concatenate([np.linspace(-120, 120, 100_001), [-3e38, 3e38, -np.inf, np.inf, np.nan]]).astype(np.float32)
    np.testing.assert_allclose(evaluate(Lanes.sigmoid, x), expit(x.astype(np.float64)), rtol=3e-7, atol=2e-38)


def test_an_element_has_the_same_bits_in_a_vector_and_in_the_remainder(rng):
    x = rng.standard_normal(200, np.float32) * 5
    assert_same_bits(evaluate(Lanes.sigmoid, x), np.concatenate([evaluate(Lanes.sigmoid, one) for one in x[:, None]]))


@pytest.mark.parametrize("kind", WITH_FORMULA, ids=lambda kind: kind.__name__)
def test_a_formula_has_the_bits_of_its_op(kind, rng):
    op = {Cast: Cast(FLOAT32), Clip: Clip(0.0, 1.0)}.get(kind) or kind()
    x = np.concatenate([SPECIAL, rng.standard_normal(90, np.float32)])
    inputs = np.broadcast_arrays(*[x[:, None], x[None], x[::-1]][: len(inspect.signature(op.formula).parameters)])
    inputs = [inputs[0] > 0, *inputs[1:]] if kind in (Where, Masked) else inputs
    with np.errstate(all="ignore"):
        expected = op.compute(*map(np.ascontiguousarray, inputs)).astype(np.float32)
        assert_same_bits(evaluate(op.formula, *(np.ascontiguousarray(x, np.float32) for x in inputs)), expected)


def test_tanh_keeps_its_relative_precision():
    x = np.float32([0, np.inf, np.nan, *np.geomspace(1e-30, 200, 100_001)]) * np.float32([[1], [-1]])
    np.testing.assert_allclose(evaluate(Lanes.tanh, x), np.tanh(x.astype(np.float64)), rtol=6e-7)


@pytest.mark.parametrize("shape", [(1, 70, 9), (3, 5, 67, 2), (2, 130, 1, 17, 33), (1, 600, 500)])
def test_a_copy_follows_any_order_of_axes(shape, rng):
    x = rng.standard_normal(shape, np.float32)
    for order in itertools.permutations(range(1, x.ndim)):
        assert_same_bits(copied(x.transpose(0, *order)), x.transpose(0, *order))


@pytest.mark.parametrize("threads", "13")
@pytest.mark.parametrize("shapes", [[(5, 1, 70), (1, 901, 1)], [(300_001,), ()], [(7, 40_001), (7, 1)], [(), ()]])
def test_inputs_broadcast(shapes, threads, monkeypatch, rng):
    monkeypatch.setenv("POPREP_THREADS", threads)
    a, b = (np.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)
    assert_same_bits(evaluate(Lanes.__sub__, a, b), np.asarray(a - b))


@pytest.mark.parametrize("part", [np.s_[1:-1, 2:-3], np.s_[::2, ::3], np.s_[::-1, ::-1], np.s_[:, 4:5], np.s_[:0]])
def test_assigning_to_a_view_touches_nothing_else(part, rng):
    target, source = rng.standard_normal((2, 9, 77), np.float32)
    expected = target.copy()
    expected[part] = source[part]
    assign(target[part], source[part])
    assert_same_bits(target, expected)


def statistics(total, peak, x):
    total.store(x.sum())
    peak.store(x.max())


def test_a_reduction_sees_every_element_of_its_line_and_no_other(rng):
    for length in range(1, 150):
        x = rng.integers(-99, -1, (3, length)).astype(np.float32)
        for_each_line(statistics, outputs := np.empty((2, 3, 1), np.float32), [x])
        assert outputs[..., 0].tolist() == [x.sum(1).tolist(), x.max(1).tolist()]
