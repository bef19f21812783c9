"""Building a forward Model. The ONNX importer and the PyTorch recorder both extend `ModelBuilder`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from ipusim.graph import Graph, Ir, Node, Tensor
from ipusim.ops.control import If, Loop, subgraphs
from ipusim.ops.random import DeriveSeed
from ipusim.ops.shape import Identity
from ipusim.ops.transfer import HostLoad
from ipusim.site import Site
from ipusim.state import Stream
from ipusim.types import INT32, TensorType
from ipusim.value import Value
from poprep.compiler.training.editing import redirect
from poprep.compiler.training.seeds import Seeds


class ModelBuilder:
    """Holds the Graph of one micro-batch, and the loops and branches that are open within it."""

    def __init__(self, replicas: int) -> None:
        self.ir = Ir(replicas)
        self.graph = self.micro_batch = self.ir.add_graph("micro_batch")
        """`graph` is where ops go at present."""
        self.seeds = Seeds(self.micro_batch)
        self._iterations: list[Tensor] = []

    def add_input(self, name: str, type: TensorType, broadcast: bool = False) -> Tensor:
        """Add a stream from the host, and return what each micro-batch loads from it."""
        self.ir.streams[name] = Stream(name, type, "in", broadcast)
        return self.micro_batch.add(HostLoad(name, type), [], Site(), names=[name]).outputs[0]

    def seed(self) -> Value:
        """Return a seed that differs between ops, replicas, micro-batches and the iterations of loops."""
        is_placed = self.micro_batch.site != Site()  # If so, that is the site of the outermost loop or branch.
        with self.micro_batch.building(None if is_placed else self.graph.site):
            seed = self.seeds.derive()
        return DeriveSeed(0)(seed, *self._iterations) if self._iterations else seed

    @contextmanager
    def subgraph(self, name: str) -> Iterator[Graph]:
        """Add the block's ops to a new Graph. They may read and write the tensors of the graphs around it."""
        outer, iterations = self.graph, list(self._iterations)
        self.graph = self.ir.add_graph(name)
        try:
            with self.graph.building(outer.site):
                yield self.graph
        finally:
            self.graph, self._iterations = outer, iterations

    def count_iterations(self) -> Tensor:
        """Make the open subgraph a loop's body, by adding an input for the number of the iteration."""
        self._iterations.append(self.graph.add_input(f"{self.graph.name}/iteration", TensorType((), INT32)))
        return self._iterations[-1]

    def add_control(self, op: If | Loop, *inputs: Value) -> list[Tensor]:
        """Add a branch or a loop. The tensors that its subgraphs use from outside become further inputs."""
        captured = [pair for graph in subgraphs(op) for pair in _capture(graph).items()]
        node = self.graph.add(op, [*cast(Sequence[Tensor], inputs), *(outer for outer, _ in captured)])
        node.modified |= {index for index, (_, x) in enumerate(captured, len(inputs)) if x in x.graph.by_ref}
        return node.outputs

    def added_since(self, serial: int) -> list[Node]:
        """Return the nodes of the present Graph that are newer than this serial number."""
        return list(itertools.takewhile(lambda node: node.serial > serial, reversed(self.graph.nodes)))[::-1]


def read_before_update(graph: Graph, variable: Tensor) -> None:
    """Let every node that only reads the variable, and so the backward pass too, get its value from before a write."""
    users = [node for node in dict.fromkeys(variable.consumers) if node.graph is graph]
    writers = [node for node in users if node.writes_to(variable)]
    readers = [node for node in users if node not in writers]
    if readers and writers:
        copy = read_through(Identity(), variable, readers)
        for node in writers:
            node.after.append(copy)


def read_through(op: Identity, variable: Tensor, readers: list[Node]) -> Node:
    """Put a node of `op` between a variable and these readers, and return it."""
    copy = readers[0].graph.add(op, [variable], readers[0].site)
    copy.origin, copy.notes = readers[0].origin, readers[0].notes.copy()
    redirect(readers, variable, copy.outputs[0])
    return copy


def _capture(graph: Graph) -> dict[Tensor, Tensor]:
    """Give the graph an input in place of each tensor from outside, and return the inputs by those tensors."""
    used = dict.fromkeys([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
    inner = {x: graph.add_input(f"{graph.name}/{x.id}", x.type) for x in used if x.graph is not graph}
    for outer, x in inner.items():
        redirect([node for node in outer.consumers if node.graph is graph], outer, x)
        if any(node.writes_to(x) for node in x.consumers):
            graph.by_ref.add(x)
            read_before_update(graph, x)
    graph.outputs = [inner.get(y, y) for y in graph.outputs]
    return inner
