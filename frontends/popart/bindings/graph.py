"""Irs and graphs."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ipusim import graph as core
from ipusim.errors import popart_exception
from ipusim.ops.control import subgraphs
from ipusim.site import MAIN, Site
from popart.bindings.node import Op
from popart.bindings.tensor import Tensor
from popart.options import SessionOptions
from popart.patterns import Patterns


class GraphId(builtins.str):
    def str(self) -> builtins.str:
        return builtins.str(self)


class Ir(core.Ir):
    """The simulator's Ir, with upstream's private methods. `owner` is the `popxl.Ir` that it belongs to."""

    def __init__(self, owner: Any = None) -> None:
        super().__init__()
        self.owner = owner
        self._options = SessionOptions()
        self._patterns = Patterns()
        self._opaque_to_autodiff: set[core.Graph] = set()
        self._removed_outputs: defaultdict[core.Graph, list[int]] = defaultdict(list)
        self._nodes_by_id: dict[int, core.Node] = {}
        """The nodes whose `Op.id` has been read."""

    def getSessionOptions(self) -> SessionOptions:
        return self._options

    def getMainGraph(self) -> Graph:
        return Graph(self.main)

    def getAllGraphs(self) -> list[Graph]:
        return [Graph(graph) for graph in self.graphs.values()]

    def getGraph(self, id: str) -> Graph:
        if id not in self.graphs:
            raise popart_exception(f"The Ir has no graph with id '{id}'. It has {list(self.graphs)}.")
        return Graph(self.graphs[id])

    def getPatterns(self) -> Patterns:
        return self._patterns

    def setPatterns(self, patterns: Patterns) -> None:
        self._patterns = patterns

    def applyPreAliasPatterns(self, graph: Graph) -> None:
        """Only popxl-addons has ops that wait for a pattern. All others run as they are."""
        from poprep.addons.ops.collectives import replace_identities  # Other programs need not load these ops.

        if self._patterns.OpToIdentity:
            replace_identities(graph._core)

    def applyInplacePattern(self, graph: Graph) -> None:
        """Nothing to do: the engine reuses an op's input by itself whenever nothing else holds it."""


@dataclass(frozen=True)
class Graph:
    _core: core.Graph

    @property
    def id(self) -> GraphId:
        return GraphId(self._core.name)

    def getIr(self) -> Ir:
        return cast(Ir, self._core.ir)

    def getOps(self) -> list[Op]:
        return [Op(node) for node in self._core.nodes]

    def getOpSchedule(self, requireOptimalSchedule: bool = True) -> list[Op]:
        """The ops of a run. Those that go with a transfer of weights are not among them."""
        return [Op(node) for node in self._core.schedule() if node.site.entry == MAIN]

    def getCalledGraphs(self) -> list[Graph]:
        return list(dict.fromkeys(Graph(graph) for node in self._core.nodes for graph in subgraphs(node.op)))

    def eraseOp(self, id: int) -> None:
        node = self.getIr()._nodes_by_id.get(id)
        if node is None or node not in self._core.nodes:
            raise popart_exception(f"Graph '{self.id}' has no op with id {id}.")
        Op(node).disconnectAllOutputs()
        self._core.remove(node)

    def topoCons(self) -> TopoCons:
        return TopoCons()

    def getTensor(self, id: str) -> Tensor:
        if id not in self._core.tensors:
            raise popart_exception(f"Graph '{self.id}' has no tensor with id '{id}'.")
        return Tensor(self._core.tensors[id])

    def getInputIds(self) -> list[str]:
        return [tensor.id for tensor in self._core.inputs]

    def getOutputIds(self) -> list[str]:
        return [tensor.id for tensor in self._core.outputs]

    def getInputTensor(self, index: int) -> Tensor:
        return Tensor(self._core.inputs[index])

    def getOutputTensor(self, index: int) -> Tensor:
        return Tensor(self._core.outputs[index])

    def getInputId(self, index: int) -> str:
        return self._core.inputs[index].id

    def getOutputId(self, index: int) -> str:
        return self._core.outputs[index].id

    def getInputIndex(self, id: str) -> int:
        return self._index(id, self._core.inputs, "input")

    def getOutputIndex(self, id: str) -> int:
        return self._index(id, self._core.outputs, "output")

    def markAsOutput(self, id: str) -> None:
        """Append an output. Existing calls gain it through `Op.createAndConnectOutTensor`."""
        self._core.outputs.append(self.getTensor(id)._core)

    def removeOutput(self, index: int) -> None:
        """Outputs keep their numbers for this call, so that several can be removed in any order."""
        removed = self.getIr()._removed_outputs[self._core]
        del self._core.outputs[index - sum(earlier < index for earlier in removed)]
        removed.append(index)

    def setCanBeRecursivelyAutodiffed(self, allowed: bool) -> None:
        opaque = self.getIr()._opaque_to_autodiff
        (opaque.discard if allowed else opaque.add)(self._core)

    def canBeRecursivelyAutodiffed(self) -> bool:
        return self._core not in self.getIr()._opaque_to_autodiff

    @staticmethod
    def unwrapped(argument: Any) -> Any:
        """Return poprep's own object behind a tensor, a replica grouping or an operator. Others stay as they are."""
        return getattr(argument, "_core", argument)

    def add_op(
        self, op: Any, inputs: Mapping[int, str], outputs: Mapping[int, str], site: Site, *constants: core.Tensor
    ) -> Op:
        """Add one of poprep's ops, as the stand-ins for C++ classes do."""
        tensors = [self.getTensor(inputs[index])._core for index in sorted(inputs)]
        names = [outputs[index] for index in sorted(outputs)]
        return Op(self._core.add(op, [*tensors, *constants], site, names=names))

    def _index(self, id: str, tensors: list[core.Tensor], what: str) -> int:
        if id not in self._core.tensors or (index := self._core.tensors[id].index_in(tensors)) is None:
            raise popart_exception(f"'{id}' is not an {what} of graph '{self.id}'. Those are {tensors}.")
        return index


class TopoCons:
    """Constraints on the order of ops. They are kept on the nodes."""

    def insert(self, before: Op, after: Op, tied: bool = False) -> None:
        after._node.after.append(before._node)

    def transferToSubgraph(self, replacement: Op, clones: Mapping[Op, Sequence[Op]], removeOld: bool = True) -> None:
        """The keys of `clones` have moved into the graph that `replacement` runs: their constraints follow them."""
        moved = {op._node: [clone._node for clone in copies] for op, copies in clones.items()}
        for node in replacement._node.graph.nodes:
            if node in moved:
                replacement._node.after += [earlier for earlier in node.after if earlier not in moved]
                for clone in moved[node]:
                    clone.after += [copy for earlier in node.after for copy in moved.get(earlier, [])]
            elif node is not replacement._node and not moved.keys().isdisjoint(node.after):
                node.after.append(replacement._node)
