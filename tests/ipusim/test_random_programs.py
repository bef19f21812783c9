"""Random programs with state, aliasing, control flow and collectives must not notice how the engine runs them."""

import random

import numpy as np
import pytest

from ipusim import passes
from ipusim.engine import Engine, Rows, blocks, engine
from ipusim.lowering import lower
from ipusim.op import current_emitter
from ipusim.ops.activation import Tanh
from ipusim.ops.collective import AllReduce, ReduceScatter, gather_shards
from ipusim.ops.control import Call, If, Loop
from ipusim.ops.elementwise import Add, Maximum
from ipusim.ops.gather import ScatterSum
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Assign, Transpose, broadcast_to, reduce_sum
from ipusim.ops.slicing import Slice
from ipusim.ops.transfer import HostLoad, RemoteLoad, RemoteStore
from ipusim.state import RemoteBuffer, Variable
from ipusim.types import TensorType
from ipusim.value import zeros_like
from poprep_collectives import Grouping, Layout, Operator
from poprep_collectives.layout import divisors
from tests.running import assert_same_bits, build, in_place, run_once, subgraph, view
from tests.threaded_ranks import on_threaded_ranks

REPLICAS = 24
LARGE = 187
"""Odd, and enough for compiled chains and products, replayed runs and deferred gradients."""
GROUPINGS = [Grouping.strided(REPLICAS, *shape) for shape in ((1, 24), (1, 2), (2, 12), (3, 2), (12, 2), (1, 3))]


class Author:
    """Writes ops on a pool of square tensors. Inner graphs read and write the outer ones' tensors too."""

    def __init__(self, seed, side):
        self.choices = random.Random(seed)
        self.side = side
        self.square = TensorType((side, side), np.float32)

    def program(self, *inputs):
        graph = current_emitter()
        graph.ir.buffers[0] = RemoteBuffer(0, self.square, 2)
        variables = [graph.add_variable(Variable(f"v{i}", self.square, GROUPINGS[0]), np.empty(0)) for i in range(2)]
        pool = self.extend([*inputs, *variables], 12, depth=2, collectives=True)
        return *variables, *pool[-3:]

    def extend(self, pool, count, depth, collectives):
        pool = list(pool)
        for _ in range(count):
            pool.append(self.one(pool, depth, collectives))
        return pool

    def one(self, pool, depth, collectives):
        pick = self.choices.choice
        a, b, grouping = pick(pool), pick(pool), pick(GROUPINGS)

        def body(collectives):
            return subgraph(lambda x: self.extend([*pool, x, x], 3, depth - 1, collectives)[-1], a)

        def remote():
            RemoteStore(0).apply((reduce_sum(a) > 0).astype(np.int32), b)
            return RemoteLoad(0, self.square)((reduce_sum(b) > 0).astype(np.int32))

        def term():
            lines = (Slice(((0, 2, 1),))(reduce_sum(a, (0,))) > 0).astype(np.int32)
            top = Slice(((0, 2, 1), (0, self.side, 1)))
            return pick([lambda: MatMul(True)(top(a), top(b)), lambda: ScatterSum(0, a.shape)(lines, top(b))])()

        def gradient():
            total = pick([term, lambda: zeros_like(a), lambda: b])()
            return Loop(subgraph(lambda x: x * 0.5 + term(), total), pick([0, 1, 2]))(total)

        row = Slice(((1, 2, 1), (0, self.side, 1)))
        writers = [
            lambda: Tanh()(a * b + 0.5) - b,
            lambda: Maximum()(a, -b),
            lambda: Tanh()(MatMul()(a, b) / self.side),
            lambda: Transpose((1, 0))(a),
            lambda: view(Transpose((1, 0)), a),
            lambda: broadcast_to(reduce_sum(a, (0,)) / self.side, a.shape) * b,
            lambda: in_place(Add(), a, Tanh()(b)),
            lambda: in_place(Assign(), a, pick([b, zeros_like(a)])),
            lambda: (in_place(Add(), view(row, a), row(b)), a)[1],
            lambda: HostLoad(stream := pick(["in0", "in1"]), current_emitter().ir.streams[stream].type)(),
        ]
        if collectives:
            writers += [
                lambda: AllReduce(grouping, pick([Operator.MEAN, Operator.MAX]))(a),
                lambda: gather_shards(
                    Tanh()(ReduceScatter(grouping, pick([Operator.ADD, Operator.LOCAL]))(a)), grouping, a.shape
                ),
            ]
        if collectives and self.side == LARGE:
            writers += [lambda: Tanh()(AllReduce(grouping, Operator.MEAN)(gradient()))] * 3
        if depth:
            writers += [
                lambda: Call(body(collectives))(a),
                lambda: Loop(body(collectives), pick([0, 1, 3]))(a),
                lambda: If(body(False), body(False))(reduce_sum(b) > 0, a, b),
            ]
        return remote() if self.choices.random() < 0.03 else pick(writers)()


def three_runs(program, side, ranks, observer=None):
    rng = np.random.default_rng(0)
    different, equal, weights = rng.standard_normal((3, REPLICAS, side, side), np.float32)

    def rank(transport):
        layout = Layout(REPLICAS, ranks, transport.rank)
        machine = Engine(program, layout, transport, observer)
        for index, grouping in enumerate(GROUPINGS[:3:2]):
            machine.write(f"v{index}", Rows.labelled(weights.copy(), grouping.group_of[layout.owned]))
        return [y for _ in range(3) for y in run_once(machine, [different[layout.owned], equal[:1]])]

    return [np.concatenate(parts) for parts in zip(*on_threaded_ranks(rank, ranks))]


@pytest.mark.parametrize(("seed", "side"), [*((seed, 3) for seed in range(60)), *((seed, LARGE) for seed in range(12))])
def test_passes_blocks_threads_and_ranks_do_not_change_the_results(seed, side, monkeypatch):
    author = Author(seed, side)
    program = lower(build(author.program, [author.square] * 2, REPLICAS))
    monkeypatch.setattr(engine, "optimise", lambda program, fuse: program)
    as_written = three_runs(program, side, 1, observer=lambda *seen: None)  # An observer also prevents every overwrite.
    monkeypatch.setattr(engine, "optimise", passes.optimise)
    whole = three_runs(program, side, 1)
    monkeypatch.setenv("POPREP_THREADS", "2")
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", [1, 17 * side * side][seed % 2])
    for plain, expected, actual in zip(
        as_written, whole, three_runs(program, side, divisors(REPLICAS)[seed % 4]), strict=True
    ):
        np.testing.assert_allclose(expected, plain, rtol=1e-3, atol=1e-3)
        assert_same_bits(actual, expected)
