import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import var_updates as updates
from tests.frontends.popxl.ops.evaluating import X, assert_close, evaluate, floats, ints


def halves(value):
    return popxl.constant(np.full(X.shape, value), popxl.float16)


def lamb_step(r1, r2, limit=None):
    return lambda t: updates.adam_var_update(t, halves(1), floats(r1), floats(r2), 0.5, limit)


UPDATES = {
    "accumulate_": (lambda t: updates.accumulate_(t, halves(3)), X + 3),
    "accumulate_ by a tensor": (lambda t: updates.accumulate_(t, t, floats([2])), 3 * X),
    "accumulate_square_": (lambda t: updates.accumulate_square_(t, halves(300), 0.5), X + 45000),
    "accumulate_mean_": (lambda t: updates.accumulate_mean_(t, halves(8), ints(3)), (3 * X + 8) / 4),
    "moving average": (lambda t: updates.accumulate_moving_average_(t, halves(8), 0.75), 0.75 * X + 2),
    "of squares": (lambda t: updates.accumulate_moving_average_square_(t, halves(8), floats(0.75)), 0.75 * X + 16),
    "sparse_accumulate_": (
        lambda t: updates.sparse_accumulate_(t, halves(3), ints([1, 1, 3, 1]), axis=-1, f=2),
        np.add(X, [0, 18, 0, 6]),
    ),
    "accumulator_scale_": (lambda t: updates.accumulator_scale_(t, 0.5), X / 2),
    "accumulator_zero_": (lambda t: updates.accumulator_zero_(ops.add_(t, np.nan)), 0 * X),
    "copy_var_update_": (lambda t: updates.copy_var_update_(t, -t), -X),
    "adam_var_update": (lamb_step(36, 4), X - 1.5),
    "with a limit on the norm": (lamb_step(36, 4, limit=4), X - 1),
    "with a weight of norm 0": (lamb_step(0, 4), X - 0.5),
    "with an update of norm 0": (lamb_step(36, 0), X - 0.5),
}


@pytest.mark.parametrize("name", UPDATES)
def test_updates_reach_the_variable(name):
    function, expected = UPDATES[name]
    (alias,), variable = evaluate(function)
    assert_close(alias, expected)
    assert_close(variable, expected)


@pytest.mark.parametrize(
    ("updater", "betas", "expected"),
    [
        (updates.adam_updater, (0.5, 0.75), 3 / 0.75 / (np.sqrt(7 / 0.4375) + 1)),
        (updates.lamb_updater, (0.5, 0.75), 3 / 0.75 / (np.sqrt(7 / 0.4375) + 1)),
        (updates.adamax_updater, (0.5,), 3 / 0.75 / (7 + 1)),
    ],
)
def test_updaters_advance_the_step_and_then_correct_for_bias(updater, betas, expected):
    def function(weight):
        step = popxl.variable(1.0)
        return updater(halves(3), halves(7), weight, step, 0.1, *betas, epsilon=1), step

    (term, step), weight = evaluate(function)
    assert_close(term, expected + 0.1 * X)
    assert (step, term.dtype, weight.tolist()) == (2, np.float32, X.tolist())


def test_without_a_step_there_is_no_correction():
    (term,), _ = evaluate(lambda t: updates.adam_updater(t, halves(16)))
    assert_close(term, X / 4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: updates.adam_updater(t, t, weight_decay=0.1), "Weight decay requires weight"),
        (lambda t: updates.lamb_updater(t, t, time_step=t, beta1=0.9), "requires both beta1 and beta2"),
        (lambda t: updates.adamax_updater(t, t), "AdaMax requires time_step"),
    ],
)
def test_incomplete_arguments_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        evaluate(function)
