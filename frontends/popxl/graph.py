"""Graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipusim import graph as core
from popxl import context
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.ir import Ir


class Graph:
    def __init__(self, ir: Ir, graph: core.Graph) -> None:
        self.ir = ir
        self._core = graph

    def __enter__(self) -> Graph:
        context._graphs.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        context._graphs.pop()

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor, self._core.inputs))
