import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.ops import collectives
from popxl.ops.collectives.collectives import to_collective_op
from popxl.transforms import autodiff
from tests.frontends.popxl.programs import per_replica, values

REPLICAS = 8
DATA = np.random.default_rng(0).integers(0, 4, (REPLICAS, 2, 3)).astype(np.float32)
GROUPS = [(1, 8), (1, 2), (2, 2), (4, 2), (1, 1)]


def members(group):
    """For each replica, the data of its whole group."""
    assignment = np.array(group.assignment)
    return np.stack([DATA[assignment == own] for own in assignment])


def test_groupings(ir):
    group = ir.replica_grouping(stride=2, group_size=2)
    assert (group.assignment, group.stride, group.num_groups) == ([0, 1, 0, 1, 2, 3, 2, 3], 2, 4)
    assert repr(group) == "ReplicaGrouping(num_replicas=8, stride=2, group_size=2, num_groups=4)"
    assert ir.replica_grouping(stride=2) == ir.replica_grouping(group_size=2).transpose() != group
    odd = group.transpose()
    assert odd == ir.replica_grouping_from_assignments([0, 0, 1, 1, 0, 0, 1, 1]) and not odd.is_const
    assert odd.const_rg == ir.replica_grouping(group_size=2) and group.const_rg == group
    assert collectives.CommGroup(collectives.CommGroupType.All) == popart.CommGroup()
    for use in (lambda: odd.stride, lambda: collectives.replicated_all_reduce(popxl.constant(1), group=odd)):
        with pytest.raises(NotImplementedError, match="constant stride"):
            use()


@pytest.mark.parametrize(("stride", "size"), GROUPS)
def test_all_reduce(ir, stride, size):
    group, x = ir.replica_grouping(stride, size), per_replica(DATA)
    oracles = {"add": np.sum, "mean": np.mean, "mul": np.prod, "min": np.min, "max": np.max, "and": np.all}
    oracles |= {"or": np.any, "square_add": lambda rows, axis: np.sum(rows**2, axis)}
    results = [collectives.replicated_all_reduce(x, op, group) for op in oracles]
    collectives.replicated_all_reduce_(x, group=group)
    assert values(*results, x) == [f(members(group), axis=1).tolist() for f in (*oracles.values(), np.sum)]


@pytest.mark.parametrize(("stride", "size"), GROUPS)
def test_gathers_and_scatters(ir, stride, size):
    group, x = ir.replica_grouping(stride, size), per_replica(DATA)
    joined = collectives.replicated_all_gather(x, axis=-1, group=group)
    shard = collectives.replicated_reduce_scatter(x, "add", group, True)
    stacked, side_by_side, own, whole, again = values(
        collectives.replicated_all_gather(x, group=group, output_shape="new_axis"),
        joined,
        collectives.replicated_slice(joined, axis=1, group=group),
        total := collectives.replicated_all_gather(shard, group=group),
        collectives.replicated_all_gather(collectives.replica_sharded_slice(total, group), 0, group, "meta_shape"),
    )
    assert (shard.shape, shard.meta_shape) == ((-(-6 // size),), (2, 3))
    assert stacked == members(group).tolist() and own == DATA.tolist()
    assert side_by_side == [np.hstack(rows).tolist() for rows in members(group)]
    assert whole == again == members(group).sum(axis=1).tolist()


def test_slice_drops_an_axis_of_one_and_its_gradient_gathers(ir):
    x = popxl.constant(DATA)
    graph = ir.create_graph(collectives.replicated_slice, x)
    (y,) = ops.call(graph, x)
    assert values(y, *ops.call(autodiff(graph).graph, y)) == [DATA.tolist(), [DATA.tolist()] * REPLICAS]


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (collectives.all_reduce, [3, 3], [30, 30]),
        (collectives.all_reduce_identical_inputs, [1, 2], [30, 30]),
        (collectives.all_reduce_identical_grad_inputs, [3, 3], [10, 20]),
    ],
)
def test_all_reduce_over_ipus(ir, function, forward, backward):
    spec = popxl.TensorSpec((), popxl.float32)
    graph = ir.create_graph(lambda *ts: function(ts, ipus=[0, 1]), spec, spec)
    ys = ops.call(graph, 1, 2)
    assert [y.ipu for y in (*ys, *function(ys[::-1]))] == [0, 1, 1, 0]
    assert [rows[0] for rows in values(*ys, *ops.call(autodiff(graph).graph, 10, 20))] == forward + backward


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("ir.replica_grouping(3)", r"divisible by .*\[1, 2, 4, 8\]"),
        ("ir.replica_grouping_from_assignments([0, 1])", "each of 8 replicas"),
        ("ir.replica_grouping_from_assignments([1, 0] * 4)", "order of first appearance"),
        ("c.replicated_all_reduce(x, group=popxl.Ir(4).replica_grouping())", "Ir with 8 replicas"),
        ("to_collective_op('local')", "Not a valid op"),
        ("c.replicated_slice(x)", "8 equal parts"),
        ("c.replicated_all_gather(x, output_shape='meta_shape')", "not a shard"),
        ("c.replicated_all_gather(x, output_shape='flat')", "must be one of"),
        ("c.replicated_all_gather(c.replica_sharded_slice(x, ir.replica_grouping(4)))", "it was sharded over"),
        ("c.all_reduce([x, x])", "Pass `ipus`"),
        ("c.all_reduce([x, x], [0])", "one IPU for each"),
        ("c.all_reduce([x, x.T], [0, 1])", "one shape and dtype"),
    ],
)
def test_mistakes_are_value_errors(ir, mistake, message):
    names = {"ir": ir, "x": popxl.constant(DATA[0]), "c": collectives, "popxl": popxl}
    with pytest.raises(ValueError, match=message):
        eval(mistake, {"to_collective_op": to_collective_op, **names})


@pytest.mark.parametrize(
    "collective",
    ["replica_sharded_slice", "replicated_all_gather", "replicated_all_reduce", "replicated_reduce_scatter"],
)
def test_results_sort_by_name_as_their_inputs_do(ir, collective):
    weights = [popxl.variable(np.ones(8, np.float32), name=name) for name in ("fc2.weight", "fc1.weight", "fc1.bias")]
    results = [getattr(popxl.ops.collectives, collective)(weight) for weight in weights]
    assert sorted(results, key=lambda t: t.name) == results[::-1]
