"""The Graph: what front ends build and transforms edit."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ipusim.errors import popart_exception
from ipusim.notes import Notes, Origin
from ipusim.op import Op, emitting
from ipusim.site import Site
from ipusim.state import Numerics, RemoteBuffer, Stream, Variable
from ipusim.types import TensorType
from ipusim.value import Value
from ipusim.wording import first_few

MAX_AXES = 30
"""NumPy broadcasts up to 32 axes, and kernels add two for the replicas and their groups."""
_NO_INPUTS: frozenset[int] = frozenset()  # Shared, because even an empty set is the largest part of a node.


class Tensor(Value):
    """A graph input, an op's output, a constant (it has `data`) or a variable (it has `variable` too)."""

    def __init__(self, graph: Graph, id: str, type: TensorType) -> None:
        super().__init__(type)
        self.graph = graph
        self.id = id
        self.producer: Node | None = None
        self.consumers: list[Node] = []
        """Once for each input that it feeds."""
        self.data: np.ndarray | None = None
        self.variable: Variable | None = None
        self.aliases: tuple[str, ...] = ()
        """Further names by which a trace finds it."""
        self._index = 0

    def index_in(self, tensors: Sequence[Tensor]) -> int | None:
        """Return this tensor's position in `tensors`, or None.

        One search caches the positions of them all, so looking up each of a call's many inputs takes linear time.
        """
        if self._index >= len(tensors) or tensors[self._index] is not self:
            for index in reversed(range(len(tensors))):
                tensors[index]._index = index
        return self._index if self._index < len(tensors) and tensors[self._index] is self else None

    @property
    def is_constant(self) -> bool:
        return self.data is not None and self.variable is None

    def __repr__(self) -> str:
        return f"{self.id}: {self.type}"


class Node:
    """One use of an op. The same op is pure, in place or a view according to its node."""

    def __init__(self, graph: Graph, op: Op, site: Site) -> None:
        self.graph = graph
        self.op = op
        self.site = site
        self.serial = next(graph.ir.serials)
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.writes: int | None = None
        """In place: the first output is written into this input, and is the same storage afterwards."""
        self.is_view = False
        """The output shares the storage of the inputs: each sees later writes to the other."""
        self.modified = _NO_INPUTS
        """For calls and loops: inputs that receive the subgraph's writes, besides its by-ref inputs."""
        self.after: list[Node] = []
        """Nodes that must run first, although no data flows from them."""
        self.origin: Origin | None = None
        """The user's operation that this node is part of. Host loads, seeds and PopXL's nodes have none."""
        self.notes: Notes = {}
        """Front ends' hints, such as a memory proportion. They never change values."""
        if callee := getattr(op, "callee", None):
            callee.calls.append(self)

    def connect(self, index: int, tensor: Tensor) -> None:
        """Replace input `index`, or append an input if `index` is their count."""
        if index < len(self.inputs):
            self.inputs[index].consumers.remove(self)
        self.inputs[index : index + 1] = [tensor]
        tensor.consumers.append(self)

    def writes_to(self, tensor: Tensor) -> bool:
        """Tell whether the node, or a subgraph of it, writes to this input in place."""
        return any(index is not None and self.inputs[index] is tensor for index in (self.writes, *self.modified))

    def add_output(self, type: TensorType, name: str | None = None) -> Tensor:
        tensor = self.graph.add_tensor(name or f"{self.site.name or self.op.name}:{len(self.outputs)}", type)
        tensor.producer = self
        self.outputs.append(tensor)
        return tensor

    def __str__(self) -> str:
        return self.site.describe(self.op.name)

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op.name}({', '.join(x.id for x in self.inputs)})"


class Graph:
    """Nodes in creation order. A node may also read and write the tensors of a graph that encloses its own."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir = ir
        self.name = name
        self.nodes: dict[Node, None] = {}
        self.tensors: dict[str, Tensor] = {}
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.by_ref: set[Tensor] = set()
        """Inputs whose writes reach the caller at every call site."""
        self.site = Site()
        """Given to the ops that are called while `building`."""
        self.calls: list[Node] = []
        """Every node that was made to call this graph, even if it has been removed since."""

    def add_tensor(self, name: str, type: TensorType) -> Tensor:
        """Ids are unique across the Ir: a name that is taken gets a suffix."""
        _check_rank(type)
        tensor = Tensor(self, self.ir.unique_name(name), type)
        self.tensors[tensor.id] = self.ir.tensors[tensor.id] = tensor
        return tensor

    def add_input(self, name: str, type: TensorType, by_ref: bool = False) -> Tensor:
        tensor = self.add_tensor(name, type)
        self.inputs.append(tensor)
        if by_ref:
            self.by_ref.add(tensor)
        return tensor

    def constant(self, data: np.ndarray, name: str = "constant") -> Tensor:
        tensor = self.add_tensor(name, TensorType(data.shape, data.dtype))
        tensor.data = data
        return tensor

    def add_variable(self, variable: Variable, data: np.ndarray) -> Tensor:
        """`data` is the initial value, in the variable's host shape. The name must be free."""
        if variable.name in self.ir.tensors:
            raise popart_exception(f"A tensor named '{variable.name}' already exists. Give the variable another name.")
        tensor = self.add_tensor(variable.name, variable.type)
        tensor.variable, tensor.data = variable, data
        return tensor

    def add(
        self,
        op: Op,
        inputs: Sequence[Tensor],
        site: Site | None = None,
        *,
        names: Sequence[str | None] = (),
        writes: int | None = None,
        view: bool = False,
    ) -> Node:
        """Append a node. If the op refuses its inputs, the graph is left as it was."""
        site = site or self.site
        try:
            types = op.output_types([x.type for x in inputs])
            for output_type in types:
                _check_rank(output_type)
            if writes is not None:
                _check_fits(types[0], inputs[writes])
                types = (inputs[writes].type, *types[1:])
        except popart_exception as error:
            given = ", ".join(map(repr, inputs)) or "no inputs"
            raise type(error)(f"{error} [{site.describe(op.name)}, given {given}]") from None
        node = Node(self, op, site)
        node.writes, node.is_view = writes, view
        for index, tensor in enumerate(inputs):
            node.connect(index, tensor)
        for output_type, name in zip(types, itertools.chain(names, itertools.repeat(None))):
            node.add_output(output_type, name)
        self.nodes[node] = None
        return node

    def emit(self, op: Op, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.add(op, inputs).outputs)

    @contextmanager
    def building(self, site: Site | None = None) -> Iterator[Graph]:
        """Add the ops that are called inside the block to this graph."""
        previous, self.site = self.site, site or self.site
        try:
            with emitting(self):
                yield self
        finally:
            self.site = previous

    def remove(self, node: Node) -> None:
        """Drop a node and its outputs, which nothing may use any longer."""
        del self.nodes[node]
        for tensor in node.inputs:
            if tensor.consumers[-1] is node:  # Usually so, and `remove` would search from the other end.
                tensor.consumers.pop()
            else:
                tensor.consumers.remove(node)
        for tensor in node.outputs:
            self.remove_tensor(tensor)

    def remove_tensor(self, tensor: Tensor) -> None:
        del self.tensors[tensor.id], self.ir.tensors[tensor.id]

    def rename(self, tensor: Tensor, name: str) -> None:
        self.remove_tensor(tensor)
        tensor.id = self.ir.unique_name(name)
        self.tensors[tensor.id] = self.ir.tensors[tensor.id] = tensor

    def clone_node(self, node: Node, inputs: Sequence[Tensor], site: Site | None = None) -> Node:
        """Append a copy of `node`, which may belong to another graph, on new inputs."""
        names = [x.id for x in node.outputs]
        clone = self.add(node.op, inputs, site or node.site, names=names, writes=node.writes, view=node.is_view)
        clone.modified, clone.origin, clone.notes = node.modified, node.origin, node.notes.copy()
        return clone

    def schedule(self) -> list[Node]:
        """Order the nodes topologically, with ties in creation order."""
        if self._is_in_order():
            return list(self.nodes)
        waiting: dict[Node, int] = {}
        followers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            earlier = {n for n in (*(x.producer for x in node.inputs), *node.after) if n in followers}
            waiting[node] = len(earlier)
            for other in earlier:
                followers[other].append(node)
        ready = sorted((node.serial, node) for node, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for node in followers[order[-1]]:
                waiting[node] -= 1
                if not waiting[node]:
                    heapq.heappush(ready, (node.serial, node))
        if stuck := [str(node) for node, count in waiting.items() if count]:
            raise popart_exception(
                f"Graph '{self.name}' has a cycle, so these ops cannot be scheduled: {first_few(stuck, 8, '; '.join)}."
            )
        return order

    def _is_in_order(self) -> bool:
        """Tell whether the nodes are listed by serial number, each after all that it waits for. Most are."""
        last = -1
        for node in self.nodes:
            if node.serial <= last or any(other.serial >= node.serial for other in node.after):
                return False
            last = node.serial
            for x in node.inputs:
                if x.producer and x.producer.serial >= last and x.graph is self:
                    return False
        return True

    def __repr__(self) -> str:
        return f"Graph({self.name!r})"


class Ir:
    """A main graph, its subgraphs, and what they share."""

    def __init__(self, replicas: int = 1) -> None:
        self.replicas = replicas
        self.serials = itertools.count()
        self.tensors: dict[str, Tensor] = {}
        self.graphs: dict[str, Graph] = {}
        self.streams: dict[str, Stream] = {}
        self.buffers: dict[int, RemoteBuffer] = {}
        self.numerics = Numerics()
        self._suffixes: dict[str, int] = {}
        self.main = self.add_graph("")

    def add_graph(self, name: str) -> Graph:
        names = itertools.chain([name], (f"{name}({n})" for n in itertools.count(len(self.graphs))))
        graph = Graph(self, next(n for n in names if n not in self.graphs))
        self.graphs[graph.name] = graph
        return graph

    def unique_name(self, name: str) -> str:
        candidate = name
        while candidate in self.tensors:
            self._suffixes[name] = self._suffixes.get(name, -1) + 1
            candidate = f"{name}__t{self._suffixes[name]}"
        return candidate

    def dismantle(self) -> None:
        """Free the graphs now: nodes and tensors refer to each other, and would wait for Python's collector."""
        for graph in self.graphs.values():
            for item in (*graph.nodes, *graph.tensors.values(), graph):
                vars(item).clear()
        vars(self).clear()

    def variables(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.variable]


def _check_rank(type: TensorType) -> None:
    if len(type.shape) > MAX_AXES:
        raise popart_exception(
            f"A tensor can have at most {MAX_AXES} axes, but {type} has {type.rank}. Merge some axes, or drop those "
            "of length 1."
        )


def _check_fits(result: TensorType, target: Tensor) -> None:
    if (result.shape, result.dtype) != (target.shape, target.dtype):
        raise popart_exception(f"The result, {result}, cannot be written in place into {target!r}.")
