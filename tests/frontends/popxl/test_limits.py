"""A program at each stated limit runs, and one past it is refused with the limit."""

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.graph import MAX_AXES
from ipusim.lowering import MAX_CHAINED_VIEWS, MAX_NESTING
from popxl import ops
from popxl.transforms import autodiff
from tests.frontends.popxl.programs import per_replica, values

REPLICAS = 2
NESTERS = {
    "call": lambda graph, x: ops.call(graph, x),
    "repeat": lambda graph, x: ops.repeat(graph, 1, x),
    "conditional": lambda graph, x: ops.conditional(x, graph, x.ir.create_graph(ops.negate, x), [x], [x]),
}


def deepest(nester):
    return MAX_NESTING if nester is NESTERS["call"] else MAX_NESTING // 3


def nested(nester, levels, x):
    """A graph that gives `x + 1` from `levels` further down, if `x` is not 0."""
    graph = x.ir.create_graph(lambda t: t + 1, x)
    for _ in range(levels):
        graph = x.ir.create_graph(nester, graph, x)
    return graph


def chained_views(x, count):
    for _ in range(count):
        x = x.T_
    return x


@pytest.mark.parametrize("nester", NESTERS.values(), ids=NESTERS)
def test_the_longest_chain_of_views_works_in_the_deepest_graph(ir, nester, tmp_path):
    def bump(t):
        ops.add_(chained_views(t, MAX_CHAINED_VIEWS), 1)
        return t

    x = per_replica([1.0, 2.0])
    graph = ir.create_graph(bump, x)
    for _ in range(deepest(nester) - 1):
        graph = ir.create_graph(nester, graph, x)
    assert values(*nester(graph, x)) == [[2, 3]]
    options = ir._pb_ir.getSessionOptions()
    options.enableEngineCaching, options.cachePath = True, str(tmp_path)
    popxl.Session(ir, "ipu_hw")
    session = popxl.Session(ir, "ipu_hw")
    assert len(list(tmp_path.iterdir())) == 1
    assert "memory" in str(poprep.report(session)).lower()


@pytest.mark.parametrize("extra", [0, 300])
@pytest.mark.parametrize("nester", NESTERS.values(), ids=NESTERS)
def test_deeper_nesting_is_refused(ir, nester, extra):
    x = popxl.variable(1.0)
    nester(nested(nester, deepest(nester) + extra, x), x)[0] * x
    with pytest.raises(popart.popart_exception, match=f"can nest {MAX_NESTING} deep"):
        popxl.Session(ir)


def test_a_graph_counts_at_the_deepest_of_its_calls(ir):
    x = popxl.variable(1.0)
    deep = nested(NESTERS["call"], MAX_NESTING - 1, x)
    ops.call(deep, x)
    ops.call(ir.create_graph(NESTERS["call"], deep, x), x)
    with pytest.raises(popart.popart_exception, match="can nest"):
        popxl.Session(ir)


def test_autodiff_keeps_to_the_same_depth(ir):
    x = popxl.variable(1.0)
    info = autodiff(nested(NESTERS["call"], MAX_NESTING - 1, x))
    assert values(*ops.call(info.graph, 3)) == [[3, 3]]
    with pytest.raises(popart.popart_exception, match="can nest"):
        autodiff(nested(NESTERS["call"], MAX_NESTING + 1, x))


@pytest.mark.parametrize("function", [lambda t: t + 1, lambda t: t], ids=["one op", "no op"])
def test_calls_that_double_at_each_level_are_refused_without_being_inlined(ir, function):
    x = popxl.variable(1.0)
    graph = ir.create_graph(function, x)
    for _ in range(30):
        graph = ir.create_graph(lambda inner, t: ops.call(inner, ops.call(inner, t)), graph, x)
    ops.call(graph, x)[0] * x
    for use in (lambda: popxl.Session(ir), lambda: autodiff(graph)):
        with pytest.raises(popart.popart_exception, match=r"limit is 10,000,000\. Replace repeated calls"):
            use()


def test_a_longer_chain_of_views_is_refused(ir):
    ops.relu(chained_views(popxl.variable(1.0), MAX_CHAINED_VIEWS + 1))
    with pytest.raises(popart.popart_exception, match=f"chain of {MAX_CHAINED_VIEWS + 1} views"):
        popxl.Session(ir)


def test_views_that_double_at_each_level_are_refused(ir):
    x = popxl.variable([1.0])
    for _ in range(30):
        x = ops.slice_(ops.concat_([x, x]), 0, 1)
    ops.relu(x)
    with pytest.raises(popart.popart_exception, match="Break the chain"):
        popxl.Session(ir)


def test_the_most_axes_work_and_one_more_is_refused(ir):
    shape = (*[1] * (MAX_AXES - 2), 2, 2)
    x = per_replica(np.arange(8.0).reshape(2, *shape))
    y = ops.collectives.replicated_all_reduce(ops.softmax(x * 0, -1) * 2 + x.T.T @ x)
    assert values(ops.sum(y, range(MAX_AXES - 1))) == [[[2 + 6 + 46 + 66 + 4, 3 + 11 + 55 + 79 + 4]] * 2]
    for make in (lambda: x.reshape((1, *shape)), lambda: popxl.variable(np.ones((1, *shape)))):
        with pytest.raises(popart.popart_exception, match=f"at most {MAX_AXES} axes"):
            make()
