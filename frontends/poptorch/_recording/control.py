"""Recording loops and branches as subgraphs.

A body may read any tensor from outside, which becomes an input of its subgraph. It may also write to one, whose value
then leaves the subgraph as a further output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch

from ipusim.graph import Graph, Tensor
from ipusim.ops.control import If, Loop
from ipusim.ops.shape import Identity
from ipusim.types import BOOL, INT32, TensorType
from ipusim.value import Value, full
from poptorch._recording.memory import Memory, constant_of
from poptorch._recording.recorder import Recorder, Scope
from poptorch._torch_internals import unrecorded

Body = Callable[..., Any]


def record_loop(recorder: Recorder, count: int, body: Body, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Record `count` runs of `body`, each on the results of the one before, and return the last results."""
    written: list[Memory] = []
    while True:  # Only recording the body shows what it writes to, and those memories must be carried too.
        initial = [*(recorder.value(x) for x in inputs), *_values(recorder, written)]
        with subgraph(recorder, "loop") as scope:
            graph = scope.graph
            carried = [graph.add_input(f"{graph.name}/carried", x.type) for x in initial]
            scope.iteration = graph.add_input(f"{graph.name}/iteration", TensorType((), INT32))
            for memory, value in zip(written, carried[len(inputs) :]):
                _replace(scope, memory, value)
            results = _results(recorder, body(*(recorder.new_tensor(v, x.dtype) for v, x in zip(carried, inputs))))
            if len(results) != len(inputs):
                raise recorder.error(f"A loop's body must return its {len(inputs)} inputs, not {len(results)} tensors.")
            finals = [*(recorder.value(y) for y in results), *_values(recorder, written)]
            with recorder.building("Loop"):
                _finish(graph, [*finals, scope.iteration + 1])
        if len(scope.outer_values) == len(written):
            break
        written = list(scope.outer_values)
        _discard(graph)
    with recorder.building("Loop"):
        captured = _capture(graph)
        outputs = Loop(graph, count).apply(*initial, full((), INT32, 0), *captured)
        return _returned(recorder, outputs, inputs, written)


def record_branch(
    recorder: Recorder, condition: torch.Tensor, sides: Sequence[tuple[Body, Sequence[torch.Tensor]]]
) -> list[torch.Tensor]:
    """Record a choice between two bodies with their arguments, and return the chosen one's results."""
    recorded = []
    for body, arguments in sides:
        with subgraph(recorder, "branch") as scope:
            results = _results(recorder, body(*arguments))
            changed = dict(zip(scope.outer_values, _values(recorder, list(scope.outer_values))))
            recorded.append((scope.graph, [recorder.value(y) for y in results], changed))
    written = list(dict.fromkeys(memory for _, _, changed in recorded for memory in changed))
    unchanged = dict(zip(written, _values(recorder, written)))
    flag = recorder.value(condition)
    with recorder.building("If"):
        for graph, values, changed in recorded:
            with graph.building(recorder.graph.site):
                _finish(graph, [*values, *(unchanged | changed).values()])
        then, otherwise = (graph for graph, _, _ in recorded)
        captured = [*_capture(then), *_capture(otherwise)]
        return _returned(recorder, If(then, otherwise).apply(flag.astype(BOOL), *captured), results, written)


@contextmanager
def subgraph(recorder: Recorder, name: str) -> Iterator[Scope]:
    """Record the block into a new Graph. Afterwards the memories outside it hold what they held before."""
    scope = Scope(recorder.ir.add_graph(name))
    recorder.scopes.append(scope)
    try:
        yield scope
    finally:
        recorder.scopes.pop()
        for memory, value in scope.outer_values.items():
            memory.value, memory.writes = value, memory.writes + 1


def _replace(scope: Scope, memory: Memory, value: Value) -> None:
    if memory.graph is not scope.graph:
        scope.outer_values.setdefault(memory, memory.value)
    memory.value, memory.writes = value, memory.writes + 1


def _values(recorder: Recorder, memories: Sequence[Memory]) -> list[Value]:
    with unrecorded(), recorder.building("Constant"):
        return [memory.value or constant_of(memory.tensor) for memory in memories]


def _results(recorder: Recorder, returned: Any) -> list[torch.Tensor]:
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not all(isinstance(y, torch.Tensor) for y in results):
        raise recorder.error(f"A body must return a tensor or a sequence of tensors, but returned {returned!r}.")
    return results


def _finish(graph: Graph, outputs: Sequence[Value]) -> None:
    graph.outputs = [cast(Tensor, Identity()(y)) for y in outputs]


def _capture(graph: Graph) -> list[Tensor]:
    """Give the graph an input for each tensor from outside that it reads, and return those tensors."""
    inner: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        for index, x in enumerate(node.inputs):
            if x.graph is not graph:
                if x not in inner:
                    inner[x] = graph.add_input(f"{graph.name}/{x.id}", x.type)
                node.connect(index, inner[x])
    return list(inner)


def _discard(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        graph.remove(node)
    del graph.ir.graphs[graph.name]


def _returned(
    recorder: Recorder, outputs: Sequence[Value], like: Sequence[torch.Tensor], written: Sequence[Memory]
) -> list[torch.Tensor]:
    for memory, value in zip(written, outputs[len(like) :]):
        _replace(recorder.scopes[-1], memory, value)
        recorder.write_sites[memory] = recorder.graph.site
    return [recorder.new_tensor(y, x.dtype) for y, x in zip(outputs, like)]
