import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipusim.engine import Engine, Rows
from ipusim.errors import popart_runtime_error, poplar_application_runtime_error
from ipusim.lowering import lower
from ipusim.op import current_emitter
from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter
from ipusim.ops.control import If, Loop
from ipusim.ops.elementwise import Add, Log
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Assign, broadcast_to
from ipusim.ops.slicing import Slice
from ipusim.ops.transfer import RemoteLoad, RemoteStore
from ipusim.state import Numerics, RemoteBuffer, Variable
from ipusim.types import TensorType
from ipusim.value import zeros_like
from poprep_collectives import Grouping, Operator, reference
from poprep_collectives.layout import divisors
from tests.collectives.problems import groupings
from tests.running import assert_same_bits, build, in_place, run, run_on_layout, run_once, subgraph, types_of, view


def variable(name, shape):
    graph = current_emitter()
    spec = Variable(name, TensorType(shape, np.float32), Grouping.strided(graph.ir.replicas))
    return graph.add_variable(spec, np.zeros(shape, np.float32))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


layouts = {"threads": st.integers(1, 3), "block_bytes": st.sampled_from([1, 100, 1 << 20])}


@given(data=st.data(), replicas=st.sampled_from([6, 8, 24]), operator=st.sampled_from(Operator), **layouts)
def test_chained_collectives_match_their_definitions_on_any_layout(data, replicas, operator, threads, block_bytes):
    first, second = data.draw(groupings(replicas)), data.draw(groupings(replicas))
    ranks = data.draw(st.sampled_from(divisors(replicas)[:4]))
    x = np.random.default_rng(0).standard_normal((replicas, 7), np.float32)

    def program(x):
        shared = AllReduce(first, operator)(x * x)
        return shared, ReduceScatter(second, operator)(shared + x), AllGather(second)(-shared)

    shared = reference.all_reduce(x * x, first, operator)
    expected = shared, reference.reduce_scatter(shared + x, second, operator), reference.all_gather(-shared, second)
    for actual, wanted in zip(run_on_layout(program, [x], ranks, threads, block_bytes), expected):
        assert_same_bits(actual, wanted)


@given(ranks=st.sampled_from([1, 2, 3]), stride=st.sampled_from([1, 3]), **layouts)
def test_a_loop_with_a_small_collective_feeds_a_large_one(ranks, stride, threads, block_bytes):
    pairs, everyone = Grouping.strided(24, stride, 2), Grouping.strided(24)
    x = expected = np.random.default_rng(0).standard_normal((24, 5), np.float32)

    def program(x):
        body = subgraph(lambda y, x: AllReduce(pairs)(y) * x, x, x)
        return AllReduce(everyone)(Loop(body, 3)(x, x))

    for _ in range(3):
        expected = reference.all_reduce(expected, pairs, Operator.ADD) * x
    (actual,) = run_on_layout(program, [x], ranks, threads, block_bytes)
    assert_same_bits(actual, reference.all_reduce(expected, everyone, Operator.ADD))


@given(ranks=st.sampled_from([1, 2, 3]), **layouts)
def test_each_replica_follows_its_own_branches_and_trip_counts(ranks, threads, block_bytes):
    def program(x):
        def step(going, y):
            y = If(subgraph(lambda y: y * 2, y), subgraph(lambda y: y + 3, y))(y > 2, y, y)
            return y < 10, y

        return Loop(subgraph(step, x < 10, x), 100, conditional=True).apply(x < 10, x)[1]

    (y,) = run_on_layout(program, [np.array([0, 1, 2, 3, 9, 50], np.float32)], ranks, threads, block_bytes)
    assert y.tolist() == [12, 16, 10, 12, 18, 50]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_branch_around_a_collective_needs_only_its_group_to_agree(ranks):
    def program(x):
        return If(subgraph(AllReduce(Grouping.strided(4, 2)), x), subgraph(lambda x: x, x))(x > 0, x, x)

    assert run_on_layout(program, [np.array([1, -2, 3, -4], np.float32)], ranks)[0].tolist() == [4, -2, 4, -4]
    with pytest.raises(
        popart_runtime_error, match=r"AllReduce.*true on replicas \[[01]\] and false on replicas \[[23]\]"
    ):
        run_on_layout(program, [np.array([1, 2, -3, -4], np.float32)], ranks)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("collective", [AllReduce, ReduceScatter])
@pytest.mark.parametrize(("ranks", "threads", "stride"), [(1, 1, 1), (1, 2, 2), (2, 1, 1), (4, 2, 2)])
def test_a_reduced_outer_product_has_the_bits_of_its_two_steps(dtype, collective, ranks, threads, stride, rng):
    x, dy = rng.standard_normal((20, 3, 300)).astype(dtype), rng.standard_normal((20, 3, 270)).astype(dtype)
    reduce = collective(Grouping.strided(20, stride), Operator.MEAN)
    (together,) = run_on_layout(lambda x, dy: reduce(MatMul(True)(x, dy)), [x, dy], ranks, threads)
    assert_same_bits(together, run(reduce, run(MatMul(True), [x, dy]))[0])


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_data_parallel_step_never_holds_a_gradient_per_replica(accumulation, monkeypatch, rng):
    monkeypatch.setenv("POPREP_THREADS", "2")
    replicas, shape = 256, (512, 512)

    def step(x, rate):
        weight, total = variable("w", shape), variable("total", shape)
        Loop(subgraph(lambda: (in_place(Add(), total, weight + x), ())[1]), accumulation).apply()
        in_place(Assign(), weight, weight - rate * AllReduce(Grouping.strided(replicas))(total))
        in_place(Assign(), total, zeros_like(total))
        return ()

    inputs = [rng.random((replicas, 512), np.float32), np.full(replicas, 1e-3, np.float32)]
    engine = Engine(lower(build(step, types_of(inputs), replicas)))
    assert peak_bytes(lambda: [run_once(engine, inputs) for _ in range(2)]) < 32 * 4 * np.prod(shape)
    assert len(engine.read("w").data) == len(engine.read("total").data) == 1


def test_a_slice_update_of_a_variable_copies_only_the_slice(rng):
    def step(x):
        in_place(
            Add(), view(Slice(((5, 6, 1), (0, 1000, 1))), variable("table", (1000, 1000))), broadcast_to(x, (1, 1000))
        )
        return ()

    x = rng.random((2, 1000), np.float32)
    engine = Engine(lower(build(step, types_of([x]), 2)))
    run_once(engine, [x])
    assert peak_bytes(lambda: run_once(engine, [x])) < 400_000
    assert_same_bits(engine.read("table").data[:, 5], x + x)


def test_remote_entries_are_separate_for_each_replica():
    def program(entry, x):
        current_emitter().ir.buffers[0] = RemoteBuffer(0, x.type, 2)
        RemoteStore(0).apply(entry, x)
        return RemoteLoad(0, x.type)(zeros_like(entry)), RemoteLoad(0, x.type)(entry)

    x = np.array([5, 6, 7], np.float32)
    assert [y.tolist() for y in run(program, [np.array([0, 1, 0]), x])] == [[5, 0, 7], [5, 6, 7]]
    with pytest.raises(poplar_application_runtime_error, match="offset 2, but remote buffer 0 has 2 entries"):
        run(program, [np.array([0, 2, 0]), x])


def test_a_trapped_run_names_the_op_and_keeps_the_variables():
    def step(x):
        weight = variable("w", ())
        in_place(Add(), weight, weight.lift(1))
        return Log()(x * weight) + 1

    ir = build(step, [TensorType((), np.float32)], 2)
    ir.numerics = Numerics(trap=True)
    engine = Engine(lower(ir))
    engine.write("w", Rows.of(np.array([3], np.float32), 2))
    with pytest.raises(poplar_application_runtime_error, match=r"Log.*replica 1"):
        run_once(engine, [np.array([1, -1], np.float32)])
    assert engine.read("w").data.tolist() == [3]


@pytest.mark.parametrize(
    ("step", "bad", "message"), [(lambda x: x * 0, np.inf, "made a NaN"), (lambda x: x > 0, np.nan, "compared a NaN")]
)
def test_an_invalid_operation_on_a_value_that_was_not_finite_is_trapped(step, bad, message):
    ir = build(step, [TensorType((), np.float32)], 2)
    ir.numerics = Numerics(trap=True)
    with pytest.raises(poplar_application_runtime_error, match=f"{message}.*replica 1"):
        run_once(Engine(lower(ir)), [np.array([1, bad], np.float32)])


def test_clearing_a_large_variable_allocates_nothing():
    def step(x):
        total = variable("total", (1024, 1024))
        in_place(Assign(), total, zeros_like(total))
        return x

    engine, inputs = Engine(lower(build(step, [TensorType((), np.float32)], 2))), [np.ones(2, np.float32)]
    run_once(engine, inputs)
    engine.write("total", Rows.of(np.ones((1, 1024, 1024), np.float32), 2))
    tracemalloc.start()
    try:
        run_once(engine, inputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20 and not engine.read("total").data.any()
