import numpy as np
import pytest

from ipusim.errors import popart_exception
from ipusim.graph import Ir
from ipusim.lowering import lower
from ipusim.op import current_emitter
from ipusim.ops.control import Call, If, Loop
from ipusim.ops.creation import Full
from ipusim.ops.elementwise import Add, Mul
from ipusim.ops.shape import Reshape, Transpose
from ipusim.ops.slicing import Concat, Slice
from ipusim.site import Site
from ipusim.types import TensorType
from tests.running import in_place, run, subgraph, view

X = np.arange(4, dtype=np.float32)[None]


def results(function, *inputs):
    return [y[0].tolist() for y in run(function, inputs or [X])]


def add_(x, number):
    return in_place(Add(), x, x.lift(number))


def test_a_write_through_views_reaches_the_base_and_every_other_view():
    def program(x):
        before, other = x + 0, view(Slice(((3, -1, -1),)), x)
        column = view(Slice(((0, 1, 1), (0, 2, 1))), view(Transpose((1, 0)), view(Reshape((2, 2)), x)))
        add_(column, 10)
        return before, x, other

    assert results(program) == [[0, 1, 2, 3], [10, 1, 12, 3], [3, 12, 1, 10]]


def test_a_view_of_several_bases_writes_to_each():
    def program(x):
        y = x + 4
        add_(view(Slice(((3, 5, 1),)), view(Concat(0), x, y)), 10)
        return x, y

    assert results(program) == [[0, 1, 2, 13], [14, 5, 6, 7]]


@pytest.mark.parametrize(("by_ref", "modified", "seen"), [((), set(), 0), ((0,), set(), 1), ((), {0}, 1)])
@pytest.mark.parametrize(("site", "times"), [(Call, 1), (lambda graph: Loop(graph, 3), 3)])
def test_only_by_ref_and_modified_inputs_write_back(by_ref, modified, seen, site, times):
    def program(x):
        graph = subgraph(lambda x: (add_(x, 1), ())[1], x, by_ref=by_ref)
        current_emitter().add(site(graph), [x]).modified = modified
        return x

    assert results(program) == [(X[0] + seen * times).tolist()]


def test_a_loop_can_swap_its_carried_values():
    def program(x):
        return Loop(subgraph(lambda a, b: (b, a + b), x, x), 4).apply(x * 0, x)

    assert results(program) == [[0, 3, 6, 9], [0, 5, 10, 15]]


def test_a_branch_writes_an_enclosing_tensor_only_when_taken():
    def program(x, condition):
        If(subgraph(lambda: (add_(x, 1), ())[1]), subgraph(tuple)).apply(condition)
        return x

    (y,) = run(program, [X, np.array([True, False])])
    assert y.tolist() == [[1, 2, 3, 4], [0, 1, 2, 3]]


def test_ordering_constraints_move_a_write():
    def program(x):
        added, doubled = add_(x, 1), in_place(Mul(), x, x.lift(2))
        added.producer.after.append(doubled.producer)
        return x

    assert results(program) == [[1, 3, 5, 7]]


def test_a_cycle_is_named():
    def program(x):
        y = x + x
        y.producer.connect(0, -y)
        return y

    with pytest.raises(popart_exception, match=r"cycle.*Add"):
        results(program)


def test_a_refused_op_names_its_inputs():
    with pytest.raises(popart_exception, match=r"broadcasting failed.*Add, given .*float32\[4\].*float32\[3\]"):
        results(lambda a, b: a + b, X, X[:, :3])


def test_an_inlined_op_lists_the_calls_that_led_to_it():
    ir = Ir()
    inner, outer = ir.add_graph("inner"), ir.add_graph("outer")
    inner.add(Full(TensorType((), np.int32), 7), [], Site(source="layer.py:1"))
    outer.add(Call(inner), [], Site(source="block.py:2"))
    for line in (3, 4):
        ir.main.add(Call(outer), [], Site(source=f"model.py:{line}"))
    described = [x.site.describe("Full") for x in lower(ir).entries["main"].region.instructions]
    assert described == [f"Full at layer.py:1, called from block.py:2, model.py:{line}" for line in (3, 4)]
