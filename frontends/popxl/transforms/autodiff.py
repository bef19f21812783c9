"""Gradient graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ipusim import graph as core
from ipusim.errors import popart_exception
from ipusim.lowering import check_nesting
from ipusim.ops.control import subgraphs
from popart import bindings as _ir
from popart.bindings import ExpectedConnectionType
from poprep.compiler.autodiff import differentiate
from popxl.graph import Graph
from popxl.tensor import Tensor
from popxl.transforms.grad_info import ExpectedConnection, GradGraphInfo

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """Build the gradient graph of `graph`, which gains the activations that this needs as further outputs.

    By default the gradients of all outputs are provided, and those of all inputs that have one are returned. Called
    graphs are differentiated too, unless `called_graphs_grad_info` has them. Returns a GradGraphInfo, or with
    `return_all_grad_graphs` one for each forward graph.
    """
    provided = _among(graph.outputs if grads_provided is None else grads_provided, graph.outputs, "grads_provided")
    required = None if grads_required is None else _among(grads_required, graph.inputs, "grads_required")
    given = {forward: info for forward, info in (called_graphs_grad_info or {}).items() if forward != graph}
    derivatives = {forward._core: info._to_derivative() for forward, info in given.items()}
    check_nesting(graph._core)
    _prepare(graph._core, set(derivatives))
    differentiate(graph._core, provided, required, derivatives)
    graph_of = graph.ir._graph
    infos = {graph_of(forward): GradGraphInfo._from_derivative(graph_of, d) for forward, d in derivatives.items()}
    return infos | given if return_all_grad_graphs else infos[graph]


def _among(tensors: Iterable[Tensor], allowed: tuple[Tensor, ...], argument: str) -> list[core.Tensor]:
    chosen, own = list(tensors), set(allowed)
    if strangers := [tensor for tensor in chosen if tensor not in own]:
        raise ValueError(f"`{argument}` has {strangers}, but takes only the graph's own {allowed}.")
    return [tensor._core for tensor in chosen]


def _prepare(graph: core.Graph, done: set[core.Graph]) -> None:
    """Leave no writes in `graph` and the graphs that it calls: they would clobber what the gradients need."""
    schedule = graph.schedule()
    position = {node: index for index, node in enumerate(schedule)}
    for node in schedule:
        if node.writes is not None and not _remove_write(node, node.inputs[node.writes], position):
            raise popart_exception(
                f"The graph {graph.name} contains a modifying op, {node}, so it has no gradient. "
                "Use the form of the op that returns a new tensor."
            )
        for callee in subgraphs(node.op):
            if callee in done:
                continue
            if not _ir.Graph(callee).canBeRecursivelyAutodiffed():
                raise popart_exception(
                    f"The graph {callee.name} is marked as unsafe to autodiff recursively, as it has a gradient graph "
                    "of its own. Pass that in `called_graphs_grad_info`."
                )
            done.add(callee)
            _prepare(callee, done)


def _remove_write(node: core.Node, target: core.Tensor, position: Mapping[core.Node, int]) -> bool:
    """Make `node` give a new value rather than write to `target`. Return False if that could change a result."""
    producer, result, outputs = target.producer, node.outputs[0], node.graph.outputs
    earlier = [reader for reader in target.consumers if position[reader] <= position[node]]
    if producer is None or any(other.is_view for other in (producer, *earlier)):
        return False
    if len(earlier) < len(target.consumers) or target in outputs:
        if result.consumers or result in outputs:
            return False
        # After `x += y` the program goes on with x. So x becomes the sum, and the unused result holds the old value.
        producer.outputs[producer.outputs.index(target)], node.outputs[0] = result, target
        result.producer, target.producer = producer, node
        for reader in earlier:
            reader.connect(reader.inputs.index(target), result)
    node.writes = None
    return True
