"""Gradient graphs."""

from __future__ import annotations

from collections.abc import Iterable

from poprep.autodiff import Derivative, differentiate
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo
from popxl.tensor import Tensor


class GradGraphInfo:
    def __init__(self, forward: Graph, derivative: Derivative) -> None:
        self.graph = Graph(forward.ir, derivative.graph)
        self._derivative = derivative

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        derivative = self._derivative
        stand_ins = derivative.graph.inputs[len(derivative.provided) :]
        return {Tensor(x): fwd_call_info.graph_to_parent(Tensor(y)) for x, y in zip(stand_ins, derivative.saved)}


def autodiff(
    graph: Graph, grads_provided: Iterable[Tensor] | None = None, grads_required: Iterable[Tensor] | None = None
) -> GradGraphInfo:
    provided, required = (None if ts is None else [t._core for t in ts] for ts in (grads_provided, grads_required))
    return GradGraphInfo(graph, differentiate(graph._core, provided, required))
