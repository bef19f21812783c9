"""Gathered shards and casts of weights exist only near their readers. The thresholds are lowered."""

import tracemalloc

import numpy as np
import pytest

import popxl
from ipusim.engine import Engine, weight_copies
from ipusim.engine.segments import Stager
from ipusim.lowering import lower
from ipusim.ops.activation import Tanh
from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter, gather_shards
from ipusim.ops.elementwise import Cast
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Transpose
from ipusim.site import MAIN
from poprep_collectives import Grouping, Layout
from popxl import ops
from tests.running import assert_same_bits, build, run_on_layout, types_of

LAYERS, WIDTH = 16, 65  # An odd width, so that the last shard is padded.
ACROSS, ALONG = Grouping.strided(8, 1, 2), Grouping.strided(8, 2, 4)


def lower_thresholds(monkeypatch, stage_bytes):
    monkeypatch.setattr(weight_copies, "_SMALLEST_BYTES", 1024)
    monkeypatch.setattr(weight_copies, "_STAGE_BYTES", stage_bytes)
    monkeypatch.setattr(weight_copies, "_WORTH_MOVING", 0)
    monkeypatch.setattr(weight_copies, "_WORTH_MORE_STAGES", 0)


def training(tensor_parallel):
    """A step that gathers each weight once, and reads it in both passes."""

    def step(x, *shards):
        joined = AllReduce(ACROSS) if tensor_parallel else lambda x: x
        weights = [Cast(np.dtype(np.float32))(gather_shards(shard, ALONG, (WIDTH, WIDTH))) for shard in shards]
        xs, gradients = [x], []
        for w in weights:
            xs.append(Tanh()(joined(MatMul()(xs[-1], w))))
        dy = xs[-1]
        for x, w in zip(xs[-2::-1], weights[::-1]):
            gradients.append(ReduceScatter(ALONG)(MatMul()(Transpose((1, 0))(x), dy)))
            dy = joined(MatMul()(dy, Transpose((1, 0))(w)))
        return dy, *gradients

    return step


def inputs(rng, batch=1):
    shards = (rng.standard_normal((8, -(-WIDTH * WIDTH // 4))) / WIDTH**0.5 for _ in range(LAYERS))
    return [rng.standard_normal((8, batch, WIDTH), np.float32), *(x.astype(np.float16) for x in shards)]


def collectives_by_stage(kind, step, arrays):
    engine = Engine(lower(build(step, types_of(arrays), 8)), Layout(8, 8))
    stages = Stager(engine.program, engine.layout, False).stages(engine.program.entries[MAIN].region)
    return [sum(isinstance(x.op, kind) for x in stage.collectives) for stage in stages]


@pytest.mark.parametrize("tensor_parallel", [False, True])
@pytest.mark.parametrize(("ranks", "threads"), [(1, 1), (1, 2), (2, 1), (8, 1)])
def test_making_copies_late_and_again_changes_no_bit(tensor_parallel, ranks, threads, rng, monkeypatch):
    step, arrays = training(tensor_parallel), inputs(rng)
    expected = run_on_layout(step, arrays)
    lower_thresholds(monkeypatch, 20_000)
    for actual, wanted in zip(run_on_layout(step, arrays, ranks, threads, block_bytes=1), expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_a_stage_exchanges_only_a_few_large_weights(tensor_parallel, rng, monkeypatch):
    step, arrays = training(tensor_parallel), inputs(rng)
    assert max(collectives_by_stage(AllGather, step, arrays)) == LAYERS
    lower_thresholds(monkeypatch, 20_000)
    assert max(collectives_by_stage(AllGather, step, arrays)) <= 2
    assert max(collectives_by_stage(ReduceScatter, step, arrays)) < LAYERS // 2


def test_no_stage_is_added_when_activations_outweigh_the_weights(rng, monkeypatch):
    lower_thresholds(monkeypatch, 20_000)
    assert collectives_by_stage(AllGather, training(False), inputs(rng, batch=64)) == [LAYERS, 0, 0]


def test_casts_of_weights_are_not_all_held_at_once(monkeypatch):
    lower_thresholds(monkeypatch, 1 << 20)
    monkeypatch.setenv("POPREP_THREADS", "1")
    ir, layers, size = popxl.Ir(2), 16, 4 * 1024 * 1024
    with ir.main_graph:
        x = popxl.variable(np.ones((2, 1, 1024), np.float16), replica_grouping=ir.replica_grouping(group_size=1))
        for _ in range(layers):
            weight = ops.cast(popxl.variable(np.eye(1024, dtype=np.float32)), popxl.float16)
            x = ops.collectives.replicated_all_reduce(x @ weight, "mean")
        ops.host_store(output := popxl.d2h_stream(x.shape, x.dtype), x)
    with popxl.Session(ir, "ipu_hw", weights_to_host_on_exit=False) as session:
        session.run()
        tracemalloc.start()
        try:
            assert (session.run()[output] == 1).all()
            assert tracemalloc.get_traced_memory()[1] < 6 * size
        finally:
            tracemalloc.stop()
