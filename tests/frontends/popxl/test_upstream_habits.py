"""What upstream PopXL accepts or computes, where a stricter or a more usual reading would differ."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from popxl import ops
from popxl.ops import var_updates
from tests.frontends.popxl.ops.evaluating import X, assert_close, evaluate, floats, ints
from tests.frontends.popxl.programs import store, values

PROBABILITIES, LOSSES = [[0.5, 0.5], [0.25, 0.75]], -np.log([0.5, 0.75])

RESULTS = {
    "one stride": (lambda t: ops.subsample(t, 2), X[::2]),
    "an empty permutation": (lambda t: ops.transpose(t, []), X.T),
    "a range as an index": (lambda t: t[range(1, 3)], X[1:]),
    "a float as a start": (lambda t: ops.dynamic_slice(t, floats([1]), [0], [2], False), X[1:]),
    "a float as an update's start": (
        lambda t: ops.dynamic_update(t, floats(2), t[:1], [0], [1], False),
        X[[0, 1, 0]],
    ),
    "a slice that ends past the end": (lambda t: ops.dynamic_slice(t, ints([2]), [0], [2], False), X[[2, 0]]),
    "a slice that starts past the end": (lambda t: ops.dynamic_slice(t, ints([4]), [0], [2], False), X[:2]),
    "an update of a whole axis, which starts past its end": (
        lambda t: ops.dynamic_update_(t, ints([[4], [1]]), t[:, 3:], [0, 1], [3, 1], True),
        X[:, [0, 3, 2, 3]],
    ),
    "a copy from another shape": (lambda t: var_updates.copy_var_update_(t, t.T), X.T.reshape(3, 4)),
    "one element added to a scalar": (lambda t: ops.add_(t[1, 1], floats([2])), 7),
    "flat rows for a sparse update": (
        lambda t: var_updates.sparse_accumulate_(t, t[:2], ints([[2], [2]])),
        [X[0], X[1], X.sum(0)],
    ),
    "a norm's parameters in any shape": (
        lambda t: ops.layer_norm(floats([[0, 4]]), floats([[1, 2]]), floats([[0], [1]]), 0),
        [[-1, 3]],
    ),
    "statistics in any shape": (
        lambda t: ops.batch_norm_inference(floats([[6]]), *[floats([[4]])] * 4, 0),
        [[8]],
    ),
    "labels in any shape": (lambda t: ops.nll_loss(floats(PROBABILITIES), ints([[0, 1]]), None, "none"), [LOSSES]),
    "the fused loss of labels in any shape": (
        lambda t: ops.nll_loss_with_softmax_grad(floats(PROBABILITIES), ints([[0], [1]]), reduction="none")[0],
        LOSSES[:, None],
    ),
    "its gradient": (
        lambda t: ops.nll_loss_with_softmax_grad(floats(PROBABILITIES), ints([[0], [1]]))[1],
        [[-0.25, 0.25], [0.125, -0.125]],
    ),
    "groups of a scatter": (
        lambda t: importlib.import_module("popxl.ops.scatter_reduce").grouped_scatter_reduce(
            t[:2], ints([[0, 0, 1, 1], [1, 0, 0, 0]]), "sum", None, 1, 2, 2
        ),
        [[1, 5], [18, 4]],
    ),
}


@pytest.mark.parametrize(("function", "expected"), RESULTS.values(), ids=RESULTS)
def test_results(function, expected):
    (actual,), _ = evaluate(function)
    assert_close(actual, expected)


def test_softmax_spans_the_later_axes_and_warns_once_where_that_matters(ir):
    x = floats(np.zeros((2, 3, 4, 1)))
    with pytest.warns(UserWarning, match="normalises axes 1 to 3 together") as caught:
        results = [ops.softmax(x, axis) for axis in (2, 1, -4)]
    assert len(caught) == 1
    assert_close(np.array([np.ravel(y)[0] for y in values(*results)]), [1 / 4, 1 / 12, 1 / 24])


def test_the_fused_loss_has_a_floor_of_1e_7_in_float16_too(ir):
    probabilities = popxl.constant([[0, 2**-16], [0, 1]], popxl.float16)
    losses, _ = ops.nll_loss_with_softmax_grad(probabilities, ints([1, 0]), reduction="none")
    np.testing.assert_allclose(*values(losses), -np.log(np.float16([2**-16, 0]) + np.float16(1e-7)), 1e-3)


@pytest.mark.parametrize("updater", [var_updates.adam_updater, var_updates.lamb_updater, var_updates.adamax_updater])
def test_an_updater_has_the_weight_s_dtype_only_with_decay(ir, updater):
    m, weight, step = popxl.variable([1.0]), popxl.variable([1.0], popxl.float16), popxl.variable(0.0)
    results = [updater(m, m, weight, step, decay, 0.9, 0.9) for decay in (None, 0.0, 0.1, floats(0))]
    assert [y.dtype for y in results] == [popxl.float32, popxl.float32, popxl.float16, popxl.float16]


def test_a_variable_is_still_one_after_adding_to_it(ir):
    variable = original = popxl.variable(1.0)
    variable += 2
    doubled = store(variable * 2)
    with popxl.Session(ir) as session:
        assert variable is original and (session.run()[doubled], session.get_tensor_data(variable)) == (6, 3)


def test_calls_loops_and_branches_take_any_iterable_and_a_number_as_the_condition(ir):
    given = {"a": floats(5), "b": floats(2)}
    graph = ir.create_graph(ops.sub, *given.values())
    called, repeated = ops.call(graph, given.values()), ops.repeat(graph, 2, iter(given.values()))
    chosen = ops.conditional(ints(0), graph, graph, given.values(), reversed(given.values()))
    assert values(*called, *repeated, *chosen) == [3, 1, -3]


def test_an_unchecked_call_may_get_its_inputs_later(ir):
    x = floats(5)
    site = ops.call_with_info(ir.create_graph(ops.sub, x, x), x, check_inputs=False)
    with pytest.raises(popart.popart_exception, match=r"'missing rhs'.*has no value"):
        popxl.Session(ir)
    site._op.connectInTensor(1, floats(2).id)
    assert values(*site.outputs) == [3]


def test_a_product_of_two_dtypes_is_refused_only_by_the_session(ir):
    assert (floats([[1]]) @ popxl.constant([[1]], popxl.float16)).dtype == popxl.float32
    with pytest.raises(popart.popart_exception, match=r"Incompatible types at .*test_upstream_habits.py:\d+"):
        popxl.Session(ir)


def test_integers_that_narrowing_would_change_are_refused(ir):
    source = popxl.h2d_stream((1,), popxl.int32)
    for dtype in (None, popxl.int32, popxl.uint32):
        with pytest.raises(ValueError, match="4294967301 does not fit in"):
            popxl.variable([1, 2**32 + 5], dtype)
    assert popxl.constant(-1, popxl.uint32)._core.data == 2**32 - 1
    sink = store(ops.host_load(source) + popxl.variable([-(2**31), 5]))
    with popxl.Session(ir) as session:
        assert session.run({source: np.int64([1])})[sink].tolist() == [1 - 2**31, 6]
        with pytest.raises(ValueError, match="2147483648 does not fit in int32"):
            session.run({source: np.int64([2**31])})


def test_an_input_that_ends_at_the_replica_axis_must_hold_one_value():
    ir = popxl.Ir(4)
    with ir.main_graph:
        source = popxl.h2d_stream((2,), popxl.int32)
        sink = store(ops.host_load(source))
    with popxl.Session(ir) as session:
        assert session.run({source: np.full(4, 7)})[sink].tolist() == [[7, 7]] * 4
        with pytest.raises(ValueError, match=r"has shape \(4,\), but needs \(4, 2\)"):
            session.run({source: np.arange(4)})


@pytest.mark.parametrize(("system", "version"), [("ipu2", "ipu2"), ("IPU-POD16", "ipu2"), ("C600", "ipu21")])
def test_a_system_s_name_compiles_offline(ir, system, version):
    ops.relu(floats(1))
    session = popxl.Session(ir, system)
    assert session._device.ipuVersion == version
    with pytest.raises(popart.popart_exception, match="offline"), session:
        pass


@pytest.mark.parametrize(
    ("assignment", "stride", "size"),
    [([0, 1, 0, 1, 2, 3, 2, 3] * 2, 2, 2), ([0, 0, 1, 1] * 2, 1, 2), ([0, 1, 1, 0], 1, 1)],
)
def test_irregular_groups_are_sharded_over_their_strided_parts(assignment, stride, size):
    ir = popxl.Ir(len(assignment))
    grouping = ir.replica_grouping_from_assignments(assignment)
    assert grouping.const_rg == ir.replica_grouping(stride, size)
    data = np.arange(grouping.num_groups * 6).reshape(-1, 6)
    with ir.main_graph:
        _, shard = popxl.replica_sharded_variable(data, replica_grouping=grouping)
        assert values(ops.collectives.replicated_all_gather(shard, group=grouping.const_rg)) == [
            data[assignment].tolist()
        ]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("ops.relu", "relu_"),
        ("ops.argminmax", "argmax"),
        ("ops.conv", "PadType"),
        ("ops.collectives.replicated_all_gather", "replicated_all_gather"),
        ("ops.var_updates.accumulate", "accumulate_mean_"),
        ("transforms.merge_exchange", "io_tile_exchange"),
    ],
)
def test_ops_import_from_upstream_s_modules_which_hide_no_function(module, name):
    package = importlib.import_module(f"popxl.{module.rpartition('.')[0]}")
    assert getattr(importlib.import_module(f"popxl.{module}"), name) is getattr(package, name)
    assert all(map(callable, (ops.relu, ops.conv, ops.collectives.replicated_all_gather)))


def test_each_call_makes_one_op_of_upstream_s_class(ir):
    x, w = popxl.variable(np.ones((2, 4))), popxl.variable(np.ones(4))
    ops.relu_(ops.layer_norm(-(x - x), w, w).reshape_((8,)))
    var_updates.accumulate_mean_(w, w, 1)
    found = ir.main_graph._pb_graph.getOps()
    for name in ("Subtract", "Negate", "GroupNorm", "ReshapeInplace", "ReluInplace", "Accumulate"):
        assert sum(isinstance(op, getattr(_ir.op, f"{name}Op")) for op in found) == 1, name


def test_a_layer_norm_is_one_op_that_saves_two_numbers_for_each_row(ir):
    x, scale, bias = floats([[0, 2, 4], [1, 1, 4]]), floats([1, 2, 3]), floats([0, 0, 0])
    graph = ir.create_graph(ops.layer_norm, x, scale, bias, 0)
    backward = popxl.transforms.autodiff(graph)
    assert [op.opType() for op in graph._pb_graph.getOps()] == ["GroupNorm"]
    assert [t.shape for t in backward.inputs] == [(2, 3), (2, 3), (3,), (2,), (2,)]
    saved = backward.inputs_dict(ops.call_with_info(graph, x, scale, bias))
    dx, dscale, dbias = map(
        np.float32, values(*ops.call(backward.graph, floats([[0, 1, 0], [0, 0, 0]]), inputs_dict=saved))
    )
    assert_close(dx, np.array([[-2, 4, -2], [0, 0, 0]]) / 3 / np.sqrt(8 / 3))
    assert (dscale.tolist(), dbias.tolist()) == ([0, 0, 0], [0, 1, 0])


def test_weights_that_addons_leaves_undefined_are_zeros(monkeypatch):
    class VariableFactory:
        shape, meta_shape, dtype, replica_grouping = (1,), (3,), popxl.float16, SimpleNamespace(num_groups=2)

        def next_data(self, empty=False):
            return np.full((2, 3), np.nan if empty else 1)

        next_memmap = next_data

    monkeypatch.setitem(sys.modules, "popxl_addons.variable_factory", SimpleNamespace(VariableFactory=VariableFactory))
    with popxl.Ir().main_graph:
        undefined, drawn = VariableFactory().next_data(empty=True), VariableFactory().next_data()
    assert (undefined.dtype, undefined.tolist(), drawn.tolist()) == (np.float16, [[0] * 3] * 2, [[1] * 3] * 2)


def test_more_starts_than_axes_give_a_warning(ir):
    with pytest.warns(UserWarning, match="has 3 elements.*Only the first 2"):
        y = ops.dynamic_slice(floats(X), ints([[1], [2], [0]]), [0, 1], [1, 2], False)
    assert values(y) == [[[6, 7]]]
