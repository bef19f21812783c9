"""Adding the simulator's ops to the current graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ipusim import graph as core
from ipusim.ops.shape import Assign
from ipusim.site import Site, user_source
from popxl.context import gcg


def build(rule: Callable[..., Any], *inputs: core.Tensor) -> Any:
    """Call an op, or a function that calls ops, in the current graph."""
    graph = gcg()._core
    for tensor in inputs:
        if tensor.graph is not graph:
            raise ValueError(f"Tensor '{tensor.id}' is not in the current graph. Pass it in as a graph input.")
    with graph.building(Site(source=user_source())):
        return rule(*inputs)


def write(target: core.Tensor, value: core.Tensor) -> core.Tensor:
    """Write `value` into `target`, and return a tensor that aliases it."""
    return build(lambda *inputs: target.graph.add(Assign(), inputs, writes=0).outputs[0], target, value)
