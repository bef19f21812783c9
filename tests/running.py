"""Running Graphs on the engine, without a front end."""

import numpy as np
import pytest

from ipusim.engine import ArrayIO, Engine, blocks
from ipusim.graph import Ir
from ipusim.lowering import lower
from ipusim.op import as_tuple, current_emitter
from ipusim.ops.transfer import HostLoad, HostStore
from ipusim.state import Stream
from ipusim.types import TensorType
from poprep_collectives import Layout
from tests.threaded_ranks import on_threaded_ranks


def build(function, types, replicas):
    """Return an Ir that loads streams in0, in1, ..., calls `function` on them, and stores out0, out1, ...."""
    ir = Ir(replicas)
    with ir.main.building():
        inputs = []
        for number, type in enumerate(types):
            ir.streams[f"in{number}"] = Stream(f"in{number}", type, "in")
            inputs.append(HostLoad(f"in{number}", type)())
        for number, output in enumerate(as_tuple(function(*inputs))):
            ir.streams[f"out{number}"] = Stream(f"out{number}", output.type, "out")
            HostStore(f"out{number}", output.type).apply(output)
    return ir


def run_once(engine, inputs):
    """Each input has one row, or one for each of the engine's replicas. So has each output."""
    streams = [stream for stream in engine.program.streams.values() if stream.direction == "out"]
    outputs = {s.name: np.empty((1, engine.team.size, *s.type.shape), s.type.dtype) for s in streams}
    engine.run(io=ArrayIO({f"in{number}": x[None] for number, x in enumerate(inputs)}, outputs))
    return [output[0] for output in outputs.values()]


def run(function, inputs, replicas=None):
    """Apply `function` of Values to arrays that have a leading axis of 1 or `replicas` rows."""
    ir = build(function, types_of(inputs), replicas or max(map(len, inputs), default=1))
    return run_once(Engine(lower(ir)), inputs)


def run_on_layout(function, inputs, ranks=1, threads=1, block_bytes=1 << 20):
    replicas = max(map(len, inputs))
    program = lower(build(function, types_of(inputs), replicas))

    def rank(transport):
        layout = Layout(replicas, ranks, transport.rank)
        own = [x if len(x) == 1 else x[layout.owned] for x in inputs]
        return run_once(Engine(program, layout, transport), own)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPREP_THREADS", str(threads))
        patch.setattr(blocks, "_BLOCK_BYTES", block_bytes)
        return [np.concatenate(parts) for parts in zip(*on_threaded_ranks(rank, ranks))]


def types_of(inputs):
    return [TensorType(x.shape[1:], x.dtype) for x in inputs]


def assert_same_bits(actual, expected):
    """NaNs count as equal: their sign and payload are outside poprep's promise."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual, expected)
    if actual.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual) | np.isnan(actual), np.signbit(expected) | np.isnan(expected))


def subgraph(function, *like, by_ref=()):
    """Return a graph of `function`, with inputs of the types of `like`, in the Ir that is being built."""
    graph = current_emitter().ir.add_graph("subgraph")
    inputs = [graph.add_input("x", x.type, by_ref=index in by_ref) for index, x in enumerate(like)]
    with graph.building():
        graph.outputs = list(as_tuple(function(*inputs)))
    return graph


def in_place(op, *inputs):
    return current_emitter().add(op, inputs, writes=0).outputs[0]


def view(op, *inputs):
    return current_emitter().add(op, inputs, view=True).outputs[0]
