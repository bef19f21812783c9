import pytest

import popart
import popxl
from popxl import ops
from popxl.transforms import ExpectedConnectionType, autodiff, decompose_sum, io_tile_exchange, merge_exchange
from tests.frontends.popxl.programs import values


def gradients(info, *arguments):
    """With a gradient of 1 for the one provided output."""
    forward = ops.call_with_info(info.forward_graph, *arguments)
    return ops.call(info.graph, 1, inputs_dict=info.inputs_dict(forward))


def test_the_info_connects_calls_made_before_and_after(ir):
    x, w = popxl.variable(3.0), popxl.variable(2.0)
    graph = ir.create_graph(lambda x, w: (x * w) * x, x, w)
    forward = ops.call_with_info(graph, x, w)
    info = autodiff(graph)
    assert decompose_sum(info.graph) == info.graph and "expected_outputs=" in repr(info)
    assert [c.connection_type for c in info.expected_inputs] == [ExpectedConnectionType.FwdGrad] + [
        ExpectedConnectionType.Fwd
    ] * 3
    assert info.inputs == (graph.outputs[0], *graph.inputs, graph.outputs[1])
    assert info.outputs == graph.inputs == tuple(c.fwd_tensor for c in info.expected_outputs)
    backward = ops.call_with_info(info.graph, 1, inputs_dict=info.inputs_dict(forward))
    by_argument = info.fwd_parent_ins_to_grad_parent_outs(forward, backward)
    assert info.fwd_graph_ins_to_grad_parent_outs(backward)[graph.inputs[1]] == by_argument[w]
    assert values(by_argument[x], by_argument[w]) == [12, 9]
    with pytest.raises(TypeError, match="Expected the site of a call"):
        info.inputs_dict(backward)


def test_provided_and_required_choose_and_order_the_gradients(ir):
    spec = popxl.TensorSpec((), popxl.float32)
    graph = ir.create_graph(lambda a, b, c: (c + c, 2 * a + 3 * b), spec, spec, spec)
    a, b, c = graph.inputs
    assert values(*gradients(autodiff(graph, graph.outputs[1:], [b, a]), 0, 0, 0)) == [3, 2]
    with pytest.raises(popart.popart_exception, match="no differentiable path"):
        autodiff(graph, graph.outputs[1:], [c])
    with pytest.raises(ValueError, match="grads_required"):
        autodiff(graph, grads_required=graph.outputs)


def test_nested_graphs_share_gradient_graphs(ir):
    x = popxl.constant(2.0)
    cube = ir.create_graph(lambda t: t * t * t, x)
    twice = ir.create_graph(lambda t: ops.call(cube, ops.call(cube, t)[0])[0], x)
    doubled = ir.create_graph(lambda t: 2 * ops.call(cube, t)[0], x)
    infos = autodiff(twice, return_all_grad_graphs=True)
    reusing = autodiff(doubled, called_graphs_grad_info=infos)
    assert infos.keys() == {twice, cube} and reusing.graph.called_graphs == (infos[cube].graph,)
    assert values(*gradients(infos[twice], x), *gradients(reusing, x)) == [9 * 2**8, 24]


@pytest.mark.parametrize(("flag", "expected"), [(True, 6), (False, -1)])
def test_the_gradient_follows_the_branch(ir, flag, expected):
    x, cond = popxl.constant(3.0), popxl.constant(flag)
    square, negate = ir.create_graph(lambda t: t * t, x), ir.create_graph(lambda t: -t, x)
    graph = ir.create_graph(lambda t, c: ops.conditional(c, square, negate, [t], [t]), x, cond)
    assert values(*gradients(autodiff(graph), x, cond)) == [expected]


def test_integers_carry_gradients_only_from_integer_outputs(ir):
    n, x = popxl.constant(5), popxl.constant([2.0, 3.0])
    assert values(*gradients(autodiff(ir.create_graph(lambda t: t * t, n)), n)) == [10]
    graph = ir.create_graph(lambda t, i: t[i - 4], x, n)
    assert autodiff(graph).outputs == graph.inputs[:1]


def test_a_write_that_nothing_else_sees_has_a_gradient(ir):
    def exp_plus_one(t):
        y = ops.exp(t)
        y += 1
        return y

    assert values(*gradients(autodiff(ir.create_graph(exp_plus_one, popxl.constant(0.0))), 0)) == [1]


def test_reads_before_and_after_a_write_get_their_own_values_and_gradients(ir):
    def function(t):
        y = t * t
        before = y * y
        y += t
        y += y
        return before + y * y

    graph = ir.create_graph(function, popxl.constant(0.0))
    gradient = gradients(autodiff(graph), 3)
    assert values(ops.call(graph, 3)[0], *gradient) == [81 + 24**2, 108 + 2 * 24 * 14]


def write_input(t):
    return ops.add_(t, t)


def write_then_read(t):
    y = t * t
    return ops.add_(y, t) * y


def write_through_view(t):
    return ops.add_(t.reshape_(()), t)


@pytest.mark.parametrize("function", [write_input, write_then_read, write_through_view])
def test_other_writes_are_refused_at_any_depth(ir, function):
    x = popxl.constant(1.0)
    inner = ir.create_graph(function, x)
    with pytest.raises(popart.popart_exception, match="contains a modifying op"):
        autodiff(ir.create_graph(lambda t: ops.call(inner, t), x))


def test_exchanges(ir):
    buffer = popxl.remote_buffer((), popxl.int32, 2)
    with merge_exchange():
        ops.remote_store(buffer, 1, popxl.constant(7))
    with io_tile_exchange():
        loaded = ops.remote_load(buffer, 1)
    assert (loaded.tile_set, values(loaded)) == ("io", [7])
    with pytest.raises(RuntimeError, match="separate blocks"), io_tile_exchange():
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 1) + 1)
