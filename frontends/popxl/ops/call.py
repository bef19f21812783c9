"""Calls and loops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ipusim.graph import Node
from ipusim.op import Op
from ipusim.ops.control import Call, Loop
from popxl.building import build
from popxl.context import gcg
from popxl.graph import Graph
from popxl.tensor import Tensor


@dataclass
class CallSiteInfo:
    called_graph: Graph
    _node: Node

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor, self._node.outputs))

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        graph, node = self.called_graph._core, self._node
        return Tensor(dict(zip([*graph.outputs, *graph.inputs], [*node.outputs, *node.inputs]))[graph_tensor._core])


Given = Mapping[Tensor, Tensor] | None


def call_with_info(graph: Graph, *inputs: Tensor, inputs_dict: Given = None) -> CallSiteInfo:
    return _add_site(Call(graph._core), graph, inputs, inputs_dict)


def call(graph: Graph, *inputs: Tensor, inputs_dict: Given = None) -> tuple[Tensor, ...]:
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def repeat(graph: Graph, repeat_count: int, *inputs: Tensor, inputs_dict: Given = None) -> tuple[Tensor, ...]:
    return _add_site(Loop(graph._core, repeat_count), graph, inputs, inputs_dict).outputs


def _add_site(op: Op, graph: Graph, inputs: tuple[Tensor, ...], inputs_dict: Given) -> CallSiteInfo:
    parameters = list(map(Tensor, graph._core.inputs))
    given = {**dict(zip(parameters, inputs)), **(inputs_dict or {})}
    if missing := [parameter.id for parameter in parameters if parameter not in given]:
        raise ValueError(f"Not enough inputs have been provided: {missing} have no value.")
    node = build(lambda *arguments: gcg()._core.add(op, arguments), *(given[p]._core for p in parameters))
    return CallSiteInfo(graph, node)
