"""Reverse-mode differentiation of a Graph. Gradients are ordinary ops, so every transform works on them too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ipusim.errors import popart_exception, popart_internal_exception
from ipusim.garbage import collector_paused
from ipusim.graph import Graph, Node, Tensor
from ipusim.op import as_tuple
from ipusim.ops.control import Call, If
from ipusim.ops.ranges import CheckRange
from ipusim.ops.shape import Identity
from ipusim.types import is_float
from ipusim.value import Value, zeros_like
from poprep.compiler import reserved


@dataclass
class Derivative:
    """A gradient graph. Its inputs are the gradients of `provided`, then the values of `saved`, both tensors of
    `forward`. Its outputs are the gradients of `required`."""

    forward: Graph
    graph: Graph
    provided: list[Tensor]
    saved: list[Tensor]
    required: list[Tensor]


Derivatives = dict[Graph, Derivative]


def backpropagate(
    nodes: Sequence[Node],
    seeds: Mapping[Tensor, Value],
    wanted: Collection[Tensor],
    target: Graph,
    derivatives: Derivatives | None = None,
    forward_value: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> dict[Tensor, Tensor]:
    """Append to `target` the gradient of each `wanted` tensor that leads to a seed through the scheduled `nodes`.

    `forward_value` gives the tensor of `target` that holds a forward tensor's value. `derivatives` holds the gradient
    graphs of called graphs, and receives those that are made on the way.
    """
    derivatives = {} if derivatives is None else derivatives
    active = _downstream(nodes, wanted, {seed.dtype for seed in seeds.values() if seed.dtype.kind in "iu"})
    gradients = {tensor: seed for tensor, seed in seeds.items() if tensor in active}
    existing = set(target.nodes)
    for node in reversed(nodes):
        dys = [gradients.get(y) for y in node.outputs]
        if not any(dys) or not node.op.differentiable or active.isdisjoint(node.inputs):
            continue
        for y, dy in zip(node.outputs, dys):
            _name_gradient(y, dy)
        with target.building(node.site.changed(part="backward", recompute=False)):
            for x, dx in zip(node.inputs, _input_gradients(node, dys, target, derivatives, forward_value)):
                if dx is None or x not in active:
                    continue
                if (dx.shape, dx.dtype) != (x.shape, x.dtype):
                    raise popart_internal_exception(f"{node} gave the gradient {dx.type} for {x!r}.")
                gradients[x] = gradients[x] + dx if x in gradients else dx
    found = {tensor: cast(Tensor, gradients[tensor]) for tensor in wanted if tensor in gradients}
    for x in (x for x in found if x.producer is None):
        _name_gradient(x, found[x])
    _remove_unused(target, [node for node in target.nodes if node not in existing], set(found.values()))
    return found


@collector_paused()
def differentiate(
    graph: Graph,
    provided: Sequence[Tensor] | None = None,
    required: Sequence[Tensor] | None = None,
    derivatives: Derivatives | None = None,
) -> Derivative:
    """Build the gradient graph of `graph`, and make each value that it needs an output of `graph` and of its calls.

    By default gradients are provided for all float outputs, and returned for every input that gets one.
    """
    derivatives = {} if derivatives is None else derivatives
    provided = list(dict.fromkeys((y for y in graph.outputs if is_float(y.dtype)) if provided is None else provided))
    backward = graph.ir.add_graph(f"{graph.name}_grad")
    seeds = {y: backward.add_input(f"{backward.name}/{reserved.GRADIENT}{_base_name(y)}", y.type) for y in provided}
    stand_ins: dict[Tensor, Tensor] = {}

    def forward_value(tensor: Tensor) -> Tensor:
        if (check := tensor.producer) and isinstance(check.op, CheckRange):
            # Saving the checked indices would give the graph an output that its callers do not expect.
            return cast(Tensor, check.op(forward_value(check.inputs[0])))
        if tensor not in stand_ins:
            stand_ins[tensor] = backward.add_tensor(f"{backward.name}/{_base_name(tensor)}", tensor.type)
            stand_ins[tensor].data = tensor.data if tensor.is_constant else None
        return stand_ins[tensor]

    wanted = graph.inputs if required is None else required
    gradients = backpropagate(graph.schedule(), seeds, wanted, backward, derivatives, forward_value)
    if required is not None and (missing := [x.id for x in required if x not in gradients]):
        raise popart_exception(
            f"Unable to provide the required gradient of {', '.join(missing)} in graph '{graph.name}': no "
            "differentiable path leads from it to a provided gradient."
        )
    returned: set[Tensor] = set()
    for x, gradient in gradients.items():
        name = f"{backward.name}/{reserved.GRADIENT}{_base_name(x)}"
        if gradient.producer is None or gradient in returned:  # Each output needs a tensor of its own.
            (gradient,) = backward.add(Identity(), [gradient], replace(graph.site, part="backward")).outputs
        backward.rename(gradient, name)
        backward.outputs.append(gradient)
        returned.add(gradient)
    for stand_in in stand_ins.values():
        if not stand_in.consumers:
            backward.remove_tensor(stand_in)
    order = {tensor: place for place, tensor in enumerate(graph.tensors.values())}
    used = (x for x, stand_in in stand_ins.items() if stand_in.consumers and not stand_in.is_constant)
    saved = sorted(used, key=lambda tensor: order.get(tensor, -1))
    backward.inputs += [stand_ins[x] for x in saved]
    at_hand = {*graph.inputs, *graph.outputs}
    add_outputs(graph, [x for x in saved if x not in at_hand])
    derivatives[graph] = Derivative(graph, backward, provided, saved, list(gradients))
    return derivatives[graph]


def add_outputs(graph: Graph, tensors: Sequence[Tensor]) -> None:
    """Make `tensors` outputs of `graph`, and of every call to it."""
    graph.outputs += tensors
    for node in graph.calls:
        if node in node.graph.nodes:
            for tensor in graph.outputs[len(node.outputs) :]:
                node.add_output(tensor.type, "/".join(filter(None, [node.graph.name, _base_name(tensor)])))


def _name_gradient(x: Tensor, gradient: Value | None) -> None:
    if isinstance(gradient, Tensor):
        gradient.aliases += tuple(reserved.GRADIENT + name for name in (x.id, *x.aliases))


def _downstream(nodes: Iterable[Node], sources: Collection[Tensor], integers: Collection[np.dtype]) -> set[Tensor]:
    """As in PopART, integers carry gradients too, but only those of the types that the seeds have."""

    def carriers(tensors: Iterable[Tensor]) -> set[Tensor]:
        return {tensor for tensor in tensors if is_float(tensor.dtype) or tensor.dtype in integers}

    active = carriers(sources)
    for node in nodes:
        if node.op.differentiable and not active.isdisjoint(node.inputs):
            active |= carriers(node.outputs)
    return active


def _input_gradients(
    node: Node, dys: list[Value | None], target: Graph, derivatives: Derivatives, value: Callable[[Tensor], Tensor]
) -> Sequence[Value | None]:
    if isinstance(node.op, Call):
        return _call_gradients(node, node.op.callee, dys, derivatives, value)
    if isinstance(node.op, If):
        return _branch_gradients(node, node.op, dys, target, derivatives, value)
    try:
        dxs = node.op.grad(dys[0] if len(dys) == 1 else tuple(dys), *map(value, [*node.inputs, *node.outputs]))
    except popart_exception as error:
        raise type(error)(f"{error} [{node}]") from None
    return as_tuple(dxs)


def _call_gradients(
    node: Node, callee: Graph, dys: list[Value | None], derivatives: Derivatives, value: Callable[[Tensor], Tensor]
) -> list[Value | None]:
    derivative = derivatives.get(callee) or differentiate(callee, derivatives=derivatives)
    outer = dict(zip([*callee.outputs, *callee.inputs], [*node.outputs, *node.inputs]))
    seeds = _summed(zip(callee.outputs, dys))
    arguments = [seeds.get(y) or zeros_like(y) for y in derivative.provided]
    arguments += [value(outer[x]) for x in derivative.saved]
    gradients = dict(zip(derivative.required, Call(derivative.graph).apply(*arguments)))
    return [gradients.get(x) for x in callee.inputs]


def _branch_gradients(
    node: Node,
    op: If,
    dys: list[Value | None],
    target: Graph,
    derivatives: Derivatives,
    value: Callable[[Tensor], Tensor],
) -> list[Value | None]:
    """Each side runs its forward ops again, which spares both sides from returning what the other one saves."""
    condition, *operands = node.inputs
    given = {index: dy for index, dy in enumerate(dys) if dy}
    floats = [index for index, x in enumerate(operands) if is_float(x.dtype)]

    def side(forward: Graph, first: int) -> Graph:
        graph = forward.ir.add_graph(f"{forward.name}_branch_grad")
        inputs = [graph.add_input(f"{graph.name}/input", x.type) for x in (*operands, *given.values())]
        copies = dict(zip(forward.inputs, inputs[first:]))
        copies.update({x: graph.constant(x.data, x.id) for x in forward.tensors.values() if x.data is not None})
        for inner in forward.schedule():
            copies.update(zip(inner.outputs, graph.clone_node(inner, [copies.get(x, x) for x in inner.inputs]).outputs))
        with graph.building(target.site):
            seeds = _summed(zip((copies[forward.outputs[index]] for index in given), inputs[len(operands) :]))
            found = backpropagate(graph.schedule(), seeds, inputs[: len(operands)], graph, derivatives)
            graph.outputs = [found.get(inputs[i]) or cast(Tensor, zeros_like(inputs[i])) for i in floats]
        return graph

    arguments = [*map(value, operands), *given.values()]
    backward = If(side(op.then, 0), side(op.otherwise, len(op.then.inputs)))
    gradients = dict(zip(floats, backward.apply(value(condition), *arguments, *arguments)))
    return [None, *(gradients.get(index) for index in range(len(operands)))]


def _summed(pairs: Iterable[tuple[Tensor, Value | None]]) -> dict[Tensor, Value]:
    """A tensor that is an output twice gets the sum of both gradients."""
    totals: dict[Tensor, Value] = {}
    for tensor, gradient in pairs:
        if gradient:
            totals[tensor] = totals[tensor] + gradient if tensor in totals else gradient
    return totals


def _remove_unused(graph: Graph, nodes: list[Node], keep: set[Tensor]) -> None:
    """Rules build the gradients of all their inputs, wanted or not."""
    for node in reversed(nodes):
        if node.outputs and not any(y.consumers or y in keep for y in node.outputs):
            graph.remove(node)


def _base_name(tensor: Tensor) -> str:
    return tensor.id.removeprefix(f"{tensor.graph.name}/")
