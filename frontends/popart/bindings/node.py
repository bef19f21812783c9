"""Ops, and the editing of their inputs and outputs."""

from __future__ import annotations

from typing import Any, ClassVar

from ipusim import graph as core
from ipusim.errors import popart_exception
from ipusim.ops.control import subgraphs
from ipusim.types import TensorType
from popart import bindings as _ir
from popart.bindings.op_types import op_type
from popart.bindings.tensor import Tensor

_FIRST_ID = 100
_CLASSES: dict[str, type[Op]] = {}


class Op:
    """A node of a graph. `Op(node)` has the class `op.<opType>Op`. One PopXL call may make several nodes."""

    _node: core.Node
    _hidden_inputs: ClassVar[int] = 0
    """How many inputs upstream numbers before those of the node."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    def __new__(cls, node: core.Node) -> Any:
        self = object.__new__(op_class(f"{op_type(node)}Op"))
        self._node = node
        return self

    @property
    def id(self) -> int:
        id = _FIRST_ID + self._node.serial
        self.getGraph().getIr()._nodes_by_id[id] = self._node
        return id

    def opType(self) -> str:
        return op_type(self._node)

    def getGraph(self) -> _ir.Graph:
        return _ir.Graph(self._node.graph)

    def getCalledGraphs(self) -> list[_ir.Graph]:
        return [_ir.Graph(graph) for graph in subgraphs(self._node.op)]

    def getVirtualGraphId(self) -> int:
        return self._node.site.ipu or 0

    def getInputIndexMap(self) -> dict[int, Tensor]:
        return dict(enumerate(self.getInputTensors(), self._hidden_inputs))

    def getOutputIndexMap(self) -> dict[int, Tensor]:
        return dict(enumerate(self.getOutputTensors()))

    def getInputTensors(self) -> list[Tensor]:
        return [self._input(index) for index in range(len(self._node.inputs))]

    def getOutputTensors(self) -> list[Tensor]:
        return [Tensor(tensor) for tensor in self._node.outputs]

    def hasInput(self, index: int) -> bool:
        return 0 <= index - self._hidden_inputs < len(self._node.inputs)

    def hasInputTensor(self, tensor: Tensor) -> bool:
        return self._node in tensor._core.consumers

    def inIndex(self, tensor: Tensor) -> int:
        if (index := tensor._core.index_in(self._node.inputs)) is None:
            raise ValueError(f"'{tensor.id}' is not an input of {self._node}.")
        return self._hidden_inputs + index

    def inTensor(self, index: int) -> Tensor:
        if not self.hasInput(index):
            raise KeyError(f"{self._node} has no input {index}.")
        return self._input(index - self._hidden_inputs)

    def outTensor(self, index: int) -> Tensor:
        return Tensor(self._node.outputs[index])

    def outId(self, index: int) -> str:
        return self._node.outputs[index].id

    def cloneIntoGraph(self, graph: _ir.Graph) -> Op:
        """Add a copy with no inputs and outputs. Connect its inputs, then its outputs, each in order, then `setup`."""
        node = self._node
        clone = core.Node(graph._core, node.op, node.site)
        clone.writes, clone.is_view = node.writes, node.is_view
        clone.modified, clone.origin, clone.notes = node.modified, node.origin, node.notes.copy()
        graph._core.nodes[clone] = None
        return Op(clone)

    def connectInTensor(self, index: int, id: str, sourceIpu: int | None = None) -> None:
        """Replace an input, or append one. A copy between IPUs already knows its source."""
        self._check_next("input", index - self._hidden_inputs, len(self._node.inputs))
        self._node.connect(index - self._hidden_inputs, self.getGraph().getTensor(id)._core)

    def createAndConnectOutTensor(self, index: int, id: str) -> None:
        """Append an output, or rename one that exists."""
        node = self._node
        self._check_next("output", index, len(node.outputs))
        if index < len(node.outputs):
            node.graph.rename(node.outputs[index], id)
        else:
            node.add_output(self._output_types()[index], id)

    def setup(self) -> None:
        """Check the inputs, and infer the types of the outputs again."""
        for tensor, type in zip(self._node.outputs, self._output_types()):
            tensor.type = type

    def disconnectAllInputs(self) -> None:
        while self._node.inputs:
            self._node.inputs.pop().consumers.remove(self._node)

    def disconnectAllOutputs(self) -> None:
        """The tensors stay in the graph, without a value, for the consumers that have yet to be moved."""
        while self._node.outputs:
            self._node.outputs.pop().producer = None

    def _input(self, position: int) -> Tensor:
        return Tensor(self._node.inputs[position])

    def _output_types(self) -> tuple[TensorType, ...]:
        return self._node.op.output_types([tensor.type for tensor in self._node.inputs])

    def _check_next(self, what: str, index: int, count: int) -> None:
        if not 0 <= index <= count:
            raise popart_exception(f"Cannot connect {what} {index} of {self._node}, which has {count}. Go in order.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._node is other._node

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._node!r})"


def op_class(name: str) -> type[Op]:
    """The class of that name. Most have no methods of their own, and are made when first named."""
    return _CLASSES.get(name) or type(name, (Op,), {})
