"""The classes of ops that have methods of their own. Any other `<opType>Op` can be named too."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, cast

from ipusim.ops.control import Loop
from ipusim.ops.matmul import MatMul
from ipusim.ops.transfer import IpuCopy
from popart import bindings as _ir
from popart.bindings.node import Op, op_class
from popart.bindings.view import Region

_PROPORTION: Final = "available_memory_proportion"

exchange = sys.modules[__name__]
"""Upstream keeps the transfers, such as `HostLoadOp`, in this submodule."""


class SubgraphOp(Op):
    def getCalledGraph(self) -> _ir.Graph:
        return self.getCalledGraphs()[0]

    def opInToSubgraphInIndex(self, index: int) -> int:
        return index - self._hidden_inputs

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index + self._hidden_inputs

    def addModified(self, index: int, regions: Iterable[Region]) -> None:
        """Let the graph's writes to this input reach the caller, unless the regions are all empty."""
        if not all(region.isEmpty() for region in regions):
            self._node.modified |= {self.opInToSubgraphInIndex(index)}


class CallOp(SubgraphOp):
    pass


class LoopOp(SubgraphOp):
    _hidden_inputs = 2  # The trip count and the condition.

    def getTripCountValue(self) -> int:
        return cast(Loop, self._node.op).count

    def getNumExplicitInputs(self) -> int:
        return self._hidden_inputs + len(self._node.inputs)

    def addLoopInput(self, index: int, id: str, subgraphId: str, overwrite: bool) -> None:
        """Append the tensor `id` to the inputs, and give the body an input for it."""
        if index != self.getNumExplicitInputs():
            raise NotImplementedError(f"A loop's inputs can only be appended, at index {self.getNumExplicitInputs()}.")
        self.connectInTensor(index, id)
        self.getCalledGraph()._core.add_input(subgraphId, self._node.inputs[-1].type)

    def addLoopOutput(self, index: int, id: str, subgraphId: str, overwrite: bool) -> None:
        """Carry the body's tensor `subgraphId` as output `index`, in place of the present one or after the last."""
        body = self.getCalledGraph()
        if index < len(body._core.outputs) and not overwrite:
            raise NotImplementedError("A loop's outputs can only be overwritten or appended.")
        body._core.outputs[index : index + 1] = [body.getTensor(subgraphId)._core]
        self.createAndConnectOutTensor(index, id)


class IpuCopyOp(Op):
    def getSourceIpu(self, id: str = "") -> int:
        return cast(IpuCopy, self._node.op).source

    def getDestIpu(self) -> int:
        return cast(IpuCopy, self._node.op).destination


class _PlannedOp(Op):
    """Its settings guide an IPU's planner, and are kept as notes."""

    def getAvailableMemoryProportion(self) -> float | None:
        return self._node.notes.get(_PROPORTION)

    def setAvailableMemoryProportion(self, proportion: float | None) -> None:
        self._node.notes[_PROPORTION] = proportion


class MatMulOp(_PlannedOp):
    def _input(self, position: int) -> _ir.Tensor:
        op = cast(MatMul, self._node.op)
        return _ir.Tensor(self._node.inputs[position], (op.transpose_a, op.transpose_b)[position])

    def useFullyConnectedPass(self) -> bool:
        return self._node.notes.get("use_fully_connected_pass", False)

    def setUseFullyConnectedPass(self, use: bool) -> None:
        self._node.notes["use_fully_connected_pass"] = use


class GatherOp(_PlannedOp):
    pass


@dataclass
class ConvOptions:
    availableMemoryProportions: list[float]


class ConvOp(Op):
    def getConvOptions(self) -> ConvOptions:
        proportion = self._node.notes.get(_PROPORTION)
        return ConvOptions([] if proportion is None else [proportion])

    def setConvOptions(self, options: ConvOptions) -> None:
        self._node.notes[_PROPORTION] = next(iter(options.availableMemoryProportions), None)


def __getattr__(name: str) -> type[Op]:
    if not name.endswith("Op"):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return op_class(name)
