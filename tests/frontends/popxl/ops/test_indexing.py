import numpy as np
import pytest

import popxl
from popart import popart_exception
from popxl import ops
from tests.frontends.popxl.ops.evaluating import X, evaluate, floats, ints


def replaced(key, value):
    result = X.copy()
    result[key] = value
    return result


RESULTS = {
    "init": (lambda t: ops.init((2,), popxl.float16, init_type="undef"), [[0, 0]]),
    "identity": (ops.identity, [X]),
    "detach": (ops.detach, [X]),
    "reshape": (lambda t: ops.reshape(t, (2, -1)), [X.reshape(2, 6)]),
    "flatten": (ops.flatten, [X.ravel()]),
    "squeeze": (lambda t: ops.squeeze(ops.reshape(t, (1, 12, 1)), [-1]), [X.reshape(1, 12)]),
    "transpose": (ops.transpose, [X.T]),
    "slice": (lambda t: ops.slice(t, [3, None], [0, 2], [-2, None], axis=[1, 0]), [X[:2, 3:0:-2]]),
    "subsample": (lambda t: ops.subsample(t, [2, 3]), [X[::2, ::3]]),
    "split evenly": (lambda t: ops.split(t, 2, axis=-1), np.split(X, 2, 1)),
    "split by lengths": (lambda t: ops.split(t, [1, 2]), [X[:1], X[1:]]),
    "concat": (lambda t: ops.concat([t, t], -1), [np.hstack([X, X])]),
    "dynamic_slice": (lambda t: ops.dynamic_slice(t, ints(1), [1], [2], True), [X[:, 1:3]]),
    "dynamic_update": (lambda t: ops.dynamic_update(t, ints(1), floats([9] * 4), [0], [1], True), [replaced(1, 9)]),
    "gather": (lambda t: ops.gather(t, ints([-1, 0]), axis=1), [X[:, [3, 0]]]),
    "tied_gather": (lambda t: ops.tied_gather(t, ints([-1, 1, 3]), zero_OOR=True), [[[0] * 4, X[1], [0] * 4]]),
    "groupedgather": (lambda t: ops.groupedgather(t, ints([[3], [0], [1]]), 1, 3), [[[3], [4], [9]]]),
    "scatter": (lambda t: ops.scatter(t, ints([[2]]), floats([[-1]]), axis=1), [replaced((0, 2), -1)]),
    "scatter_reduce": (lambda t: ops.scatter_reduce(t, ints([1, 0, 1]), "sum", axis_size=2), [[X[1], X[0] + X[2]]]),
    "scatter_reduce onto values": (
        lambda t: ops.scatter_reduce(t, ints([0, 0, 0]), "min", floats([[9, 0, 9, 0]])),
        [[[0, 0, 2, 0]]],
    ),
    "onehot": (lambda t: ops.onehot(ints([2, 0]), ints(3), floats([5, 7]), -1), [[[5, 5, 7], [7, 5, 5]]]),
    "topk": (lambda t: ops.topk(t, 2, 0, True, True), [X[:0:-1], [[2] * 4, [1] * 4]]),
    "interpolate": (lambda t: ops.interpolate(t, (1, 0.5), "linear"), [(X[:, ::2] + X[:, 1::2]) / 2]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_right_and_leave_the_input_alone(name):
    function, expected = RESULTS[name]
    results, variable = evaluate(function)
    assert [y.tolist() for y in results] == [np.array(y).tolist() for y in expected]
    assert variable.tolist() == X.tolist()


VIEWS = {
    "detach_": (ops.detach_, 1),
    "reshape_": (lambda t: ops.reshape_(t, (6, 2)), (0, slice(2, 4))),
    "flatten_": (ops.flatten_, (0, 1)),
    "transpose_": (ops.transpose_, (slice(None), 1)),
    "slice_": (lambda t: ops.slice_(t, [1, 2], [3, 4]), (2, slice(2, 4))),
    "concat_": (lambda t: ops.concat_([ops.init((1, 4), t.dtype), t]), 0),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_to_entry_1_of_a_view_reaches_its_base(name):
    make_view, written = VIEWS[name]

    def write(t):
        view = make_view(t)
        return ops.dynamic_update_(view, ints(1), floats(np.full(view.shape[1:], -1)), [0], [1], False)

    assert evaluate(write)[1].tolist() == replaced(written, -1).tolist()


def test_names_and_hints_are_kept():
    with popxl.Ir().main_graph:
        shard = ops.init((2,), popxl.float32, "shard", meta_shape=(2, 2))
        assert (shard.name, shard.meta_shape, ops.rename(shard, "copy").name) == ("shard", (2, 2), "copy")
        picked = ops.gather(shard, ints([0]), available_memory_proportion=0.25)
        assert picked._core.producer.notes["available_memory_proportion"] == 0.25


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda t: ops.reshape(t, (5, -1)), ValueError, "5 does not divide its 12 elements"),
        (lambda t: ops.reshape(t, (5, 2)), popart_exception, "Cannot reshape 12 elements"),
        (lambda t: ops.squeeze(t, [0]), ValueError, "Cannot squeeze the axes"),
        (lambda t: ops.transpose(t, (0, 0)), popart_exception, "not a permutation"),
        (lambda t: ops.slice(t, [0], [1, 2]), ValueError, "same length"),
        (lambda t: ops.slice(t, [0, 1], axis=[1, -1]), ValueError, "duplicates"),
        (lambda t: ops.split(t, 2), ValueError, "does not equally divide"),
        (lambda t: ops.concat([]), ValueError, "at least one tensor"),
        (lambda t: ops.gather(t, t), popart_exception, "must be integers"),
        (lambda t: ops.groupedgather(t, ints([[0], [0]]), 1, 2), popart_exception, "group size of 2"),
        (lambda t: ops.onehot(ints([0]), ops.identity(ints(2)), floats([0, 1]), 0), ValueError, "must be a constant"),
        (lambda t: ops.scatter_reduce(t, ints([0] * 3), "mean"), ValueError, "Unknown reduction 'mean'"),
        (lambda t: ops.interpolate(t, (1, 2), "area"), ValueError, "Unknown mode 'area'"),
        (lambda t: ops.init((1,), t.dtype, init_type="one"), ValueError, "Unknown init_type"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(function, error, message):
    with popxl.Ir().main_graph, pytest.raises(error, match=message):
        function(popxl.variable(X))
