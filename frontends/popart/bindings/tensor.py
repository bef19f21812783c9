"""Tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ipusim import graph as core
from ipusim.errors import popart_exception
from ipusim.ops.control import If, subgraphs
from popart import bindings as _ir
from popart.bindings.enums import TensorType
from popart.bindings.view import Region
from popart.tensorinfo import TensorInfo


@dataclass(frozen=True)
class Consumers:
    _core: core.Tensor

    def getOps(self) -> list[_ir.Op]:
        return [_ir.Op(node) for node in dict.fromkeys(self._core.consumers)]


@dataclass(frozen=True)
class Tensor:
    _core: core.Tensor
    _transposed: bool = field(default=False, compare=False)
    """As an operand of a product that swaps its last two axes, which upstream would do with an op of its own."""

    @property
    def id(self) -> str:
        return self._core.id

    @property
    def info(self) -> TensorInfo:
        type, shape = self._core.type, self._core.shape
        return TensorInfo._of(type.with_shape((*shape[:-2], *shape[:-3:-1])) if self._transposed else type)

    @property
    def consumers(self) -> Consumers:
        return Consumers(self._core)

    def tensorType(self) -> TensorType:
        if self._core.data is not None:
            return TensorType.Variable if self._core.variable else TensorType.Const
        return TensorType.Stream if self.id in self._core.graph.ir.streams else TensorType.ActGrad

    def getGraph(self) -> _ir.Graph:
        return _ir.Graph(self._core.graph)

    def hasProducer(self) -> bool:
        return self._core.producer is not None

    def getProducer(self) -> _ir.Op:
        if self._core.producer is None:
            raise popart_exception(f"Tensor '{self.id}' has no producer. Ask `hasProducer` first.")
        return _ir.Op(self._core.producer)

    def modifiedRegionsByOps(self, ops: Iterable[_ir.Op]) -> list[Region]:
        """All of the tensor if one of `ops` may write to any of it, even through a view or a call."""
        modified = _is_written(self._core, {op._node for op in ops})
        return [Region.getFull(self._core.shape) if modified else Region.getEmpty(self._core.rank)]


def _is_written(tensor: core.Tensor, nodes: Collection[core.Node]) -> bool:
    for node in tensor.consumers:
        if node.is_view and _is_written(node.outputs[0], nodes):
            return True
        if node in nodes and any(node.inputs[index] is tensor for index in _written_inputs(node)):
            return True
    return False


def _written_inputs(node: core.Node) -> frozenset[int]:
    if node.writes is not None:
        return frozenset({node.writes})
    graphs = [] if isinstance(node.op, If) else subgraphs(node.op)
    return node.modified | {index for graph in graphs for index, x in enumerate(graph.inputs) if x in graph.by_ref}
