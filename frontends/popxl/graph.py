"""Graphs."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from ipusim import graph as core
from ipusim.ops.control import subgraphs
from popart import bindings as _ir
from poprep.addons.initialisers import wrap_addons_initialisers
from popxl.context import Hook, Hooks, get_current_context
from popxl.tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from popxl.ir import Ir


class TensorTuple:
    """A cached tuple of PopXL tensors. Without the cache, a loop over `graph.inputs[i]` would take quadratic time."""

    def __init__(self) -> None:
        self._cores: list[core.Tensor] = []
        self._tensors: tuple[Tensor, ...] = ()

    def of(self, cores: list[core.Tensor]) -> tuple[Tensor, ...]:
        """Return `cores` as PopXL's tensors."""
        if cores != self._cores:
            self._cores, self._tensors = list(cores), tuple(map(Tensor, cores))
        return self._tensors


class Graph:
    """A graph of an `Ir`. Ops that are made inside `with graph:` join it."""

    def __init__(self, ir: Ir | None = None, graph: core.Graph | None = None, /) -> None:
        if ir is None or graph is None:
            raise TypeError("Cannot create a popxl.Graph directly. Use `Ir.create_graph` or `Ir.create_empty_graph`.")
        self._ir = ir
        self._core = graph
        self._hooks = Hooks()
        self._inputs, self._outputs = TensorTuple(), TensorTuple()

    @property
    def ir(self) -> Ir:
        """The Ir that the graph belongs to."""
        return self._ir

    @property
    def main_graph(self) -> Graph:
        """The main graph of this graph's Ir."""
        return self._ir.main_graph

    @property
    def id(self) -> str:
        """A name that no other graph of the Ir has. It is empty for the main graph."""
        return self._core.name

    @property
    def name(self) -> str:
        """The name for people to read: that of the traced function, or "main". It need not be unique."""
        return re.sub(r"_subgraph\(\d+\)", "", self.id) or "main"

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The input tensors, in the order that `ops.call` takes their values."""
        return self._inputs.of(self._core.inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        """The input tensors, keyed by `Tensor.name`."""
        return {tensor.name: tensor for tensor in self.inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The output tensors, in the order that `ops.call` returns their values."""
        return self._outputs.of(self._core.outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor of this graph, without those of the graphs that it calls."""
        return tuple(map(Tensor, self._core.tensors.values()))

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables. Only the main graph has any."""
        return tuple(tensor for tensor in self.tensors if isinstance(tensor, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, including those made from numbers in expressions such as `x + 1`."""
        return tuple(tensor for tensor in self.tensors if isinstance(tensor, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The graphs that this one's calls, loops and branches run directly, each listed once."""
        called = dict.fromkeys(graph for node in self._core.nodes for graph in subgraphs(node.op))
        return tuple(map(self._ir._graph, called))

    def get_tensor(self, tensor_id: str) -> Tensor:
        """Return this graph's tensor with that `Tensor.id`. Raises `ValueError` if there is none."""
        if tensor_id not in self._core.tensors:
            raise ValueError(f"Graph '{self.name}' has no tensor with id '{tensor_id}'. See its `tensors`.")
        return Tensor(self._core.tensors[tensor_id])

    def register_op_created_hook(self, fn: Hook) -> int:
        """Call `fn` with each new op of this graph, until the returned handle is removed."""
        return self._hooks.register(fn)

    def remove_op_created_hook(self, handle: int) -> None:
        """Stop calling the function that `register_op_created_hook` gave this handle."""
        self._hooks.remove(handle)

    @classmethod
    def _from_pb(cls, graph: _ir.Graph) -> Graph:
        return graph.getIr().owner._graph(graph._core)

    @property
    def _pb_graph(self) -> _ir.Graph:
        return _ir.Graph(self._core)

    @property
    def _by_ref_inputs(self) -> set[Tensor]:
        return set(map(Tensor, self._core.by_ref))

    def _create_tensor_id(self, name: str | None = None) -> str:
        """A free id for a tensor of this graph, under the current name scopes."""
        path = [self.id, *get_current_context().name_scopes, name or "t"]
        return self._core.ir.unique_name("/".join(filter(None, path)))

    def __contains__(self, value: Any, /) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"Only a Tensor can be in a graph, but got {type(value).__name__}.")
        return value._core.graph is self._core

    def __enter__(self) -> Graph:
        wrap_addons_initialisers()
        get_current_context().push_graph(self)
        return self

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        get_current_context().pop_graph()

    def __eq__(self, value: object, /) -> bool:
        return isinstance(value, Graph) and self._core is value._core

    def __hash__(self) -> int:
        return hash(self._core)

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"
