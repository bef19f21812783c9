"""Recording loops and branches as subgraphs.

A body may read any tensor from outside, which becomes an input of its subgraph. It may also write to one, whose value
then leaves the subgraph as a further output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ipusim.graph import Graph, Tensor
from ipusim.op import as_tuple
from ipusim.ops.control import If, Loop
from ipusim.ops.shape import Identity
from ipusim.types import BOOL, INT32
from ipusim.value import Value, full
from poptorch._recording.memory import Memory, constant_of
from poptorch._recording.recorder import Recorder
from poptorch._torch_internals import unrecorded

Body = Callable[..., Any]


def record_loop(recorder: Recorder, count: int, body: Body, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Record `count` runs of `body`, each on the results of the one before, and return the last results."""
    written: list[Memory] = []
    while True:  # Only recording the body shows what it writes to, and those memories must be carried too.
        initial = [*(recorder.value(x) for x in inputs), *_values(recorder, written)]
        with recorder.subgraph("loop") as graph:
            carried = [graph.add_input(f"{graph.name}/carried", x.type) for x in initial]
            iteration = recorder.count_iterations()
            for memory, value in zip(written, carried[len(inputs) :]):
                _replace(recorder, memory, value)
            results = _results(recorder, body(*(recorder.new_tensor(v, x.dtype) for v, x in zip(carried, inputs))))
            if len(results) != len(inputs):
                raise recorder.error(f"A loop's body must return its {len(inputs)} inputs, not {len(results)} tensors.")
            finals = [*(recorder.value(y) for y in results), *_values(recorder, written)]
            with recorder.building("Loop"):
                _finish(graph, [*finals, iteration + 1])
        if len(recorder.outer_values[graph]) == len(written):
            break
        written = list(recorder.outer_values[graph])
        _discard(graph)
    with recorder.building("Loop"):
        outputs = recorder.add_control(Loop(graph, count), *initial, full((), INT32, 0))
        return _returned(recorder, outputs, inputs, written)


def record_branch(
    recorder: Recorder, condition: torch.Tensor, sides: Sequence[tuple[Body, Sequence[torch.Tensor]]]
) -> list[torch.Tensor]:
    """Record a choice between two bodies with their arguments, and return the chosen one's results."""
    recorded = []
    for body, arguments in sides:
        with recorder.subgraph("branch") as graph:
            results = _results(recorder, body(*arguments))
            memories = list(recorder.outer_values[graph])
            changed = dict(zip(memories, _values(recorder, memories)))
            recorded.append((graph, [recorder.value(y) for y in results], changed))
    written = list(dict.fromkeys(memory for _, _, changed in recorded for memory in changed))
    unchanged = dict(zip(written, _values(recorder, written)))
    flag = recorder.value(condition)
    with recorder.building("If"):
        for graph, values, changed in recorded:
            with graph.building(recorder.graph.site):
                _finish(graph, [*values, *(unchanged | changed).values()])
        then, otherwise = (graph for graph, _, _ in recorded)
        return _returned(recorder, recorder.add_control(If(then, otherwise), flag.astype(BOOL)), results, written)


def _replace(recorder: Recorder, memory: Memory, value: Value) -> None:
    recorder.note_write(memory)
    memory.replace(value)


def _values(recorder: Recorder, memories: Sequence[Memory]) -> list[Value]:
    with unrecorded(), recorder.building("Constant"):
        return [memory.value or constant_of(memory.tensor) for memory in memories]


def _results(recorder: Recorder, returned: Any) -> list[torch.Tensor]:
    results = list(as_tuple(returned))
    if not all(isinstance(y, torch.Tensor) for y in results):
        raise recorder.error(f"A body must return a tensor or a sequence of tensors, but returned {returned!r}.")
    return results


def _finish(graph: Graph, outputs: Sequence[Value]) -> None:
    graph.outputs = [cast(Tensor, Identity()(y)) for y in outputs]


def _discard(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        graph.remove(node)
    del graph.ir.graphs[graph.name]


def _returned(
    recorder: Recorder, outputs: Sequence[Value], like: Sequence[torch.Tensor], written: Sequence[Memory]
) -> list[torch.Tensor]:
    for memory, value in zip(written, outputs[len(like) :]):
        _replace(recorder, memory, value)
        recorder.write_sites[memory] = recorder.graph.site
    return [recorder.new_tensor(y, x.dtype) for y, x in zip(outputs, like)]
