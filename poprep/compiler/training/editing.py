"""Small edits and queries of a Graph that the transforms share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import cast

from ipusim.graph import Graph, Node, Tensor
from ipusim.notes import Kind, Origin
from ipusim.op import current_emitter
from ipusim.ops.control import subgraphs
from ipusim.ops.shape import Assign, Identity
from ipusim.ops.transfer import HostLoad
from ipusim.value import Value, zeros_like


def assign(target: Value, value: Value) -> None:
    """Write `value` into `target`, in the graph that is being built."""
    cast(Graph, current_emitter()).add(Assign(), [cast(Tensor, target), cast(Tensor, value)], writes=0)


def drain(accumulator: Value) -> Value:
    """Return the accumulator's value, and reset it with fresh zeros, which all replicas then share."""
    total = Identity()(accumulator)
    assign(accumulator, zeros_like(accumulator))
    return total


def rewire(graph: Graph, replacement: Callable[[Node, Tensor], Value]) -> None:
    """Replace each input that a node only reads. The ops that `replacement` calls run just before that node."""
    for node in graph.schedule():
        with graph.building(node.site):
            for index, x in enumerate(node.inputs):
                if index != node.writes and (new := replacement(node, x)) is not x:
                    node.connect(index, cast(Tensor, new))
        node.serial = next(graph.ir.serials)  # Ties are scheduled by serial, and writes in place rely on that order.
        graph.nodes[node] = graph.nodes.pop(node)


def redirect(readers: Iterable[Node], old: Tensor, new: Tensor) -> None:
    """Let these nodes read `new` wherever they read `old`."""
    for node in dict.fromkeys(readers):
        for index in [i for i, x in enumerate(node.inputs) if x is old]:
            node.connect(index, new)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and all those of the graphs that they run."""
    for node in nodes:
        yield node
        for graph in subgraphs(node.op):
            yield from walk(graph.nodes)


def is_written(tensor: Tensor) -> bool:
    """Tell whether any node writes to the tensor in place."""
    return any(node.writes_to(tensor) for node in tensor.consumers)


def has_effect(node: Node) -> bool:
    """Tell whether the node does more than make its outputs."""
    return node.writes is not None or bool(node.modified) or any(inner.op.effect for inner in walk([node]))


def kind_of(node: Node) -> Kind:
    """The kind of the user's operation that the node is part of."""
    return node.origin.kind if node.origin else "other"


def user_ops(graph: Graph) -> list[list[Node]]:
    """The nodes of each of the user's ops, in schedule order."""
    groups: dict[Origin, list[Node]] = {}
    for node in graph.schedule():
        if node.origin:
            groups.setdefault(node.origin, []).append(node)
    return list(groups.values())


def downstream(graph: Graph, sources: Iterable[Tensor]) -> set[Tensor]:
    """The sources, and every tensor that depends on one."""
    found = set(sources)
    for node in graph.schedule():
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def prune(graph: Graph, needed: Collection[Tensor]) -> None:
    """Drop what neither `needed` nor an effect depends on, so that the host need not feed an unused input."""
    for node in reversed(graph.schedule()):
        if any(y.consumers or y in needed for y in node.outputs):
            continue
        if isinstance(node.op, HostLoad):
            del graph.ir.streams[node.op.stream]
        elif has_effect(node):
            continue
        graph.remove(node)
