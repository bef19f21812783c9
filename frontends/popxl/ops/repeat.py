"""Loops."""

from __future__ import annotations

import operator
from typing import Any

from ipusim import graph as core
from ipusim.ops.control import Call, Loop
from popxl.context import get_current_context
from popxl.errors import OpError
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo, InputsDict, add_site, bind
from popxl.tensor import Tensor


class _LoopSiteInfo(CallSiteInfo):
    def _modify(self, index: int) -> None:
        assert isinstance(self._node.op, Loop)
        for node in (self._node, *self._node.op.body.nodes):
            node.modified |= {index}


def repeat(graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """Call `graph` `repeat_count` times. Its outputs become its first inputs in the next iteration."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None, check_inputs: bool = True
) -> CallSiteInfo:
    """Like `repeat`, but return the call site. Without `check_inputs`, only `Session` refuses a missing input."""
    if operator.index(repeat_count) < 0:
        raise ValueError(f"Repeat count must be >= 0, but got {repeat_count}.")
    if len(graph.outputs) > len(graph.inputs):
        raise ValueError(
            f"To repeat the subgraph '{graph.name}', each output needs an input to be carried to, but it has "
            f"{len(graph.outputs)} outputs and {len(graph.inputs)} inputs. Add inputs, or return less."
        )
    for output, carried in zip(graph.outputs, graph.inputs):
        if (output.shape, output.dtype) != (carried.shape, carried.dtype):
            raise OpError(
                f"To repeat the subgraph '{graph.name}', its output {output!r} must have the shape and dtype of the "
                f"input that it is carried to, {carried!r}. Return the outputs in the order of the inputs."
            )
    arguments = bind(graph, inputs, inputs_dict, check_inputs)
    return _LoopSiteInfo(add_site(Loop(_body(graph), operator.index(repeat_count)), arguments, graph), graph)


def _body(graph: Graph) -> core.Graph:
    """Return a loop body that only calls `graph`.

    Outputs that `autodiff` adds to `graph` later are then not carried. popxl-addons also expects this extra graph.
    """
    wrapper = graph.ir.create_empty_graph(f"{graph.name}__loop_wrapper")
    body = wrapper._core
    inputs = [
        body.add_input(wrapper._create_tensor_id(x.name), x._core.type, x._core in graph._core.by_ref)
        for x in graph.inputs
    ]
    names = [f"{body.name}/{y.name}" for y in graph.outputs]
    body.outputs = list(
        body.add(Call(graph._core), inputs, get_current_context()._get_op_settings(), names=names).outputs
    )
    return body
