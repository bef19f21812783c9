import numpy as np
import pytest

import popxl
from popxl import ops
from tests.frontends.popxl.programs import per_replica, values

REPLICAS = 2


class Affine(popxl.Module):
    def build(self, x, shift=0):
        self.w = popxl.graph_input(x.shape, x.dtype, "w")
        return x * self.w + shift


def bump(by_ref: "popxl.TensorByRef", by_value: popxl.Tensor):
    by_ref += 1
    by_value += 1


def test_tracing_makes_inputs_of_tensors_specs_and_sequences(ir):
    def total(a, others, *rest, scale, **named):
        return sum([*others, *rest, *named.values()], a) * scale

    one = popxl.constant(1)
    graph = ir.create_graph(total, one, [one.spec, one], one, scale=2, z=one)
    assert list(graph.inputs_by_name) == ["a", "others_0", "others_1", "rest_0", "z"]
    assert graph.id == f"{graph.name}_subgraph(0)" and graph.name.endswith("sequences.total")
    assert (graph.ir, graph.main_graph, ir.main_graph.name) == (ir, ir.main_graph, "main")
    assert graph.inputs[0] in graph and one not in graph and graph.inputs[0].scope == graph.id in repr(graph)
    assert values(*ops.call(graph, 1, [2, 3], 4, 5)) == [[30, 30]]
    assert (ir.main_graph.called_graphs, len(graph.constants), graph.variables) == ((graph,), 1, ())
    assert ir != popxl.Ir() and repr(ir) == f"Ir[id={ir.id}]"


def test_a_call_site_relates_both_graphs(ir):
    module, x, w = Affine(), popxl.constant(2), popxl.variable(5)
    graph = ir.create_graph(module, x, shift=1)
    site = ops.call_with_info(graph, x, inputs_dict={module.w: w})
    assert (site.called_graph, site.inputs, site.parent_input(1)) == (graph, (x, w), w)
    assert (site.graph_to_parent(module.w), site.parent_to_graph(site.parent_output(0))) == (w, graph.outputs[0])
    assert site.graph_to_parent_input_index(1) == site.parent_to_graph_input_index(1) == 1
    assert site.graph_to_parent_output_index(0) == site.parent_to_graph_output_index(0) == 0
    with graph:
        popxl.graph_output(-module.w)
    assert values(*site.outputs) == [[11, 11], [-5, -5]]


@pytest.mark.parametrize(("marked", "expected"), [(False, [4, 0]), (True, [4, 4])])
def test_only_by_ref_and_marked_inputs_write_back(ir, marked, expected):
    a, b = popxl.variable(0), popxl.variable(0)
    graph = ir.create_graph(bump, a, b)
    for site in (ops.call_with_info(graph, a, b), ops.repeat_with_info(graph, 3, a, b)):
        if marked:
            site.set_parent_input_modified(b)
    assert [row[0] for row in values(a, b)] == expected


@pytest.mark.parametrize(("count", "expected"), [(0, 1), (3, 8)])
def test_repeat_carries_its_outputs(ir, count, expected):
    module, x = Affine(), popxl.constant(1)
    graph = ir.create_graph(module, x)
    assert values(*ops.repeat(graph, count, x, inputs_dict={module.w: 2})) == [[expected] * 2]


def test_each_replica_takes_its_own_branch(ir):
    x, y = popxl.constant(3), popxl.constant(4)
    then, otherwise = ir.create_graph(lambda a: -a, x), ir.create_graph(lambda a, b: a * b, x, y)
    cond = per_replica([True, False])
    site = ops.conditional_with_info(cond, then, otherwise, [x], [y], else_inputs_dict={otherwise.inputs[1]: x})
    assert (site.called_graph, site.inputs) == ((then, otherwise), (cond, x, y, x))
    assert [site.is_parent_index_in_then_branch(i) for i in (1, 2, 3)] == [True, False, False]
    assert [site.parent_to_graph_input_index(i) for i in (1, 2, 3)] == [0, 0, 1]
    assert (site.graph_to_parent_input_index(0), site.graph_to_parent_input_index(1, False)) == (1, 3)
    assert site.graph_to_parent_output_index(0, False) == site.parent_to_graph_output_index(0, False) == 0
    assert site.graph_to_parent(otherwise.outputs[0]) == site.outputs[0]
    assert site.parent_to_graph(y) == otherwise.inputs[0]
    with pytest.raises(NotImplementedError):
        site.set_parent_input_modified(x)
    assert values(*site.outputs, *ops.conditional(~cond, then, then, [x], [y])) == [[-3, 12], [-4, -3]]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ("ops.call(g, x)", ValueError, r"Not enough inputs.*\['b'\]"),
        ("ops.call(g, x, x, x)", ValueError, "takes 2, but got 3"),
        ("ops.call(g, x, x, inputs_dict={g.inputs[0]: x})", ValueError, "specified twice"),
        ("ops.call(g, x, x, inputs_dict={x: x})", ValueError, "not in the called graph"),
        ("ops.call(g, x, popxl.constant(np.ones(3)))", ValueError, r"\(\)\] cannot take .*\(3,\)\]"),
        ("ops.call(g, x, 'text')", TypeError, "Tensor or a number"),
        ("ops.call(g, x, g.inputs[0])", ValueError, "not in the current Graph"),
        ("ops.call(ir.main_graph)", ValueError, "only another subgraph"),
        ("ops.repeat(g, -1, x, x)", ValueError, "must be >= 0"),
        ("ops.repeat(ir.create_graph(lambda a: (a, a), x), 2, x)", ValueError, "2 outputs and 1 inputs"),
        ("ops.repeat(ir.create_graph(lambda a: a.reshape([1]), x), 2, x)", ValueError, "that it is carried to"),
        ("ops.conditional(popxl.constant([1, 0]), g, g, [x, x], [x, x])", ValueError, "one boolean"),
        ("ops.conditional(true, g, ir.create_empty_graph(), [x, x])", ValueError, "same number of outputs"),
        ("ops.conditional(true, *[ir.create_graph(bump, x, x)] * 2)", NotImplementedError, "by reference"),
        ("ir.create_graph(lambda a: a, x, x)", ValueError, "do not match the signature"),
        ("ir.create_graph(lambda a: a, [x, 1])", TypeError, "mixes tensors"),
        ("ir.create_graph(lambda: 1)", ValueError, "must return None"),
        ("ir.create_graph(lambda: x + 1)", ValueError, "popxl.graph_input"),
        ("ir.create_graph(lambda: popxl.variable(1))", ValueError, "Create it in the main graph"),
        ("ops.remote_code_load(ir.main_graph, 'executable')", ValueError, "graph that it is in"),
        ("ops.remote_code_load(g, 'disk')", ValueError, "io_buffer"),
        ("popxl.Module()()", NotImplementedError, "must define `build`"),
    ],
)
def test_mistakes_are_refused_where_they_are_made(ir, mistake, error, message):
    x = popxl.constant(1.0)
    names = {"ir": ir, "x": x, "true": popxl.constant(True), "g": ir.create_graph(lambda a, b: a + b, x, x)}
    with pytest.raises(error, match=message):
        eval(mistake, {"ops": ops, "popxl": popxl, "np": np, "bump": bump, **names})


def test_an_input_added_after_a_call_is_reported(ir):
    graph = ir.create_empty_graph("late")
    ops.call(graph)
    with graph:
        popxl.graph_input((), popxl.int32)
    with pytest.raises(ValueError, match=r"test_graphs\.py.*passes 0 inputs"):
        popxl.Session(ir)


def test_a_graph_s_and_a_call_s_tensors_are_wrapped_once_and_follow_changes(ir):
    x = popxl.variable(1.0)
    graph = ir.create_graph(lambda a, b: (a * b, ops.add_(b, a)), x, x)
    site = ops.call_with_info(graph, x, x)
    assert graph.inputs is graph.inputs and site.outputs is site.outputs
    with graph:
        popxl.graph_output(graph.inputs[0] + 5)
    assert [site.parent_to_graph(y) for y in site.outputs] == list(graph.outputs) and len(site.outputs) == 3
    site.set_parent_input_modified(x)
    assert values(site.outputs[2], x) == [[7, 7], [2, 2]]
