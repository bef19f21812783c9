"""Walking and ordering the nodes of ONNX graphs."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx

from ipusim.errors import popart_exception
from ipusim.wording import first_few

Nodes = Iterable[onnx.NodeProto]
Whole = onnx.ModelProto | onnx.GraphProto
"""A graph, or a model with its functions."""


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The graphs among the node's attributes."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Nodes) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def model_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the model's graph and of its functions, at any depth."""
    return all_nodes(node for part in (model.graph, *model.functions) for node in part.node)


def all_graphs(whole: Whole) -> list[onnx.GraphProto]:
    """The main graph, and then the subgraphs at any depth."""
    main = whole.graph if isinstance(whole, onnx.ModelProto) else whole
    return [main, *(attribute.g for attribute in all_attributes(whole) if attribute.HasField("g"))]


def all_attributes(whole: Whole) -> list[onnx.AttributeProto]:
    """Every node's attributes at any depth, and the defaults of a model's functions."""
    if isinstance(whole, onnx.GraphProto):
        return [attribute for node in all_nodes(whole.node) for attribute in node.attribute]
    defaults = [attribute for function in whole.functions for attribute in function.attribute_proto]
    return [*(attribute for node in model_nodes(whole) for attribute in node.attribute), *defaults]


def all_tensors(whole: Whole) -> list[onnx.TensorProto]:
    """Every initializer and then every tensor attribute, at any depth."""
    attributes = [tensor for a in all_attributes(whole) for tensor in ([a.t] if a.HasField("t") else a.tensors)]
    return [*(tensor for graph in all_graphs(whole) for tensor in graph.initializer), *attributes]


def defined_names(graph: onnx.GraphProto) -> set[str]:
    """The graph's inputs, initializers and node outputs."""
    return {x.name for x in (*graph.input, *graph.initializer)} | {name for n in graph.node for name in n.output}


def used_names(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    names = set(node.input)
    for graph in subgraphs(node):
        names |= {x.name for x in graph.output}.union(*map(used_names, graph.node)) - defined_names(graph)
    return names - {""}


def remove_named(entries: Any, names: Collection[str]) -> None:
    """Delete the inputs, initializers or attributes that have these names from their list."""
    for index in reversed(range(len(entries))):
        if entries[index].name in names:
            del entries[index]


def describe(node: onnx.NodeProto) -> str:
    """Identify a node in a message: by its name, or else by its outputs."""
    if node.name:
        return f"{node.op_type} (node '{node.name}')"
    return f"{node.op_type} (the node that makes {', '.join(map(repr, node.output)) or 'nothing'})"


def sorted_nodes(nodes: Nodes) -> list[onnx.NodeProto]:
    """Order the nodes topologically, with ties in the order given."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise popart_exception(f"Two nodes produce the tensor '{name}'. Give each output its own name.")
    earlier = [sorted(producers[name] for name in used_names(node) if name in producers) for node in nodes]
    if all(found[-1] < index for index, found in enumerate(earlier) if found):  # As ONNX asks, and most models are.
        return nodes
    sorter = graphlib.TopologicalSorter(dict(enumerate(earlier)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = first_few((describe(nodes[index]) for index in error.args[1][:0:-1]), spell=" <- ".join)
        raise popart_exception(f"The graph has a cycle, in which each node waits for the next: {cycle}.") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(nodes[index := heapq.heappop(ready)])
        sorter.done(index)
    return order
