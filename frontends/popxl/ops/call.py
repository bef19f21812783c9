"""Calling a subgraph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ipusim import graph as core
from ipusim.op import Op
from ipusim.ops.control import Call
from popart import bindings as _ir
from popxl.building import adding_ops, as_tensor
from popxl.checks import check_in_graph
from popxl.context import gcg
from popxl.errors import OpError
from popxl.graph import Graph, TensorTuple
from popxl.tensor import Tensor

InputsDict = Mapping[Tensor, Any] | None


class CallSiteInfo:
    """One call of a graph: relates the graph's inputs and outputs to the caller's tensors."""

    def __init__(self, node: core.Node, graph: Graph, /) -> None:
        self._node = node
        self._graph = graph
        self._inputs, self._outputs = TensorTuple(), TensorTuple()

    @property
    def called_graph(self) -> Any:
        """The graph that is called."""
        return self._graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that are passed in."""
        return self._inputs.of(self._node.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The caller's tensors that hold the results."""
        return self._outputs.of(self._node.outputs)

    def parent_input(self, idx: int) -> Tensor:
        """Return `inputs[idx]`."""
        return Tensor(self._node.inputs[checked_index(idx, self._node.inputs, "input")])

    def parent_output(self, idx: int) -> Tensor:
        """Return `outputs[idx]`."""
        return Tensor(self._node.outputs[checked_index(idx, self._node.outputs, "output")])

    def graph_to_parent_input_index(self, idx: int) -> int:
        """Return the position in `inputs` of the value for the graph's input `idx`."""
        return checked_index(idx, self._node.inputs, "input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the position of the graph's input that `inputs[idx]` feeds."""
        return checked_index(idx, self._node.inputs, "input")

    def graph_to_parent_output_index(self, idx: int) -> int:
        """Return the position in `outputs` of the graph's output `idx`."""
        return checked_index(idx, self._node.outputs, "output")

    def parent_to_graph_output_index(self, idx: int) -> int:
        """Return the position of the graph's output that `outputs[idx]` holds."""
        return checked_index(idx, self._node.outputs, "output")

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The caller's tensor for an input or output of the graph."""
        for inner, outer in self._ends()[:: -1 if graph_tensor._core.producer else 1]:
            if (index := graph_tensor._core.index_in(inner)) is not None:
                return Tensor(outer[index])
        raise ValueError(f"{graph_tensor!r} is not an input or an output of the called graph, {self.called_graph}.")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The graph's tensor for an input or output of the call."""
        inputs, *outputs = self._ends()
        inner, outer = outputs[0] if parent_tensor._core.producer is self._node else inputs
        if (index := parent_tensor._core.index_in(outer)) is not None:
            return Tensor(inner[index])
        raise ValueError(f"{parent_tensor!r} is not an input or an output of this call of {self.called_graph}.")

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        """Let the graph's writes to this input reach `parent_tensor`. Only what is written changes."""
        tensor, inputs = parent_tensor._core, self._node.inputs
        if (first := tensor.index_in(inputs)) is None:
            raise ValueError(f"{parent_tensor!r} is not an input of this call. Its inputs are {self.inputs}.")
        is_repeated = tensor.consumers.count(self._node) > 1
        for index in [index for index, x in enumerate(inputs) if x is tensor] if is_repeated else [first]:
            self._modify(index)

    def _modify(self, index: int) -> None:
        self._node.modified |= {index}

    @property
    def _op(self) -> _ir.Op:
        return _ir.Op(self._node)

    def _ends(self) -> list[tuple[list[core.Tensor], list[core.Tensor]]]:
        """The inputs and then the outputs, each as the graph's and as the caller's."""
        graph = self._graph._core
        return [(graph.inputs, self._node.inputs), (graph.outputs, self._node.outputs)]


def call(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """Call `graph`, and return its outputs.

    `inputs` feed its first inputs. Each is a tensor, a number, an array, or an iterable of those, which is unpacked.
    `inputs_dict` maps the graph's other inputs to their values.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: InputsDict = None, check_inputs: bool = True
) -> CallSiteInfo:
    """Like `call`, but return the call site. Without `check_inputs`, only `Session` refuses a missing input."""
    return CallSiteInfo(add_site(Call(graph._core), bind(graph, inputs, inputs_dict, check_inputs), graph), graph)


def bind(graph: Graph, inputs: Iterable[Any], inputs_dict: InputsDict, check_inputs: bool) -> list[core.Tensor]:
    """Return the caller's tensor for each input of `graph`."""
    caller, parameters = gcg(), graph.inputs
    if graph.ir != caller.ir or graph in (caller, caller.main_graph):
        raise ValueError(f"{caller!r} cannot call {graph!r}: only another subgraph of the same Ir can be called.")
    positional = [item for value in inputs for item in (value if _is_collection(value) else [value])]
    if len(positional) > len(parameters):
        raise ValueError(
            f"Too many inputs have been provided: '{graph.name}' takes {len(parameters)}, but got {len(positional)}."
        )
    given = dict(zip(parameters, positional))
    for parameter, value in (inputs_dict or {}).items():
        if parameter in given:
            raise ValueError(f"Graph input tensor is specified twice: {parameter!r}, by position and in `inputs_dict`.")
        given[parameter] = value
    if strangers := given.keys() - parameters:
        raise ValueError(
            f"The keys {sorted(strangers, key=repr)} of `inputs_dict` are not in the called graph's inputs. "
            f"Take them from {parameters}."
        )
    missing = [parameter for parameter in parameters if parameter not in given]
    if missing and check_inputs:
        names = [parameter.name for parameter in missing]
        raise ValueError(f"Not enough inputs have been provided: {names} of '{graph.name}' have no value.")
    for x in missing:  # Lowering refuses a tensor that nothing gives a value.
        given[x] = Tensor(caller._core.add_tensor(caller._create_tensor_id(f"missing {x.name}"), x._core.type))
    return [_argument(parameter, given[parameter]) for parameter in parameters]


def add_site(op: Op, arguments: Sequence[core.Tensor], graph: Graph) -> core.Node:
    """Add an op that runs `graph`, and name its outputs after the graph's."""
    with adding_ops() as caller:
        node = caller.add(op, arguments)
    for outer, inner in zip(node.outputs, graph.outputs):
        caller.rename(outer, gcg()._create_tensor_id(inner.name))
    return node


def checked_index(index: int, items: Sequence[object], what: str) -> int:
    """Return `index`, or raise `IndexError` if `items` has no such position."""
    if not 0 <= index < len(items):
        raise IndexError(f"There is no {what} {index}: there are {len(items)}.")
    return index


def _is_collection(value: Any) -> bool:
    """Tell whether `value` holds several inputs. An array is one input."""
    return isinstance(value, Iterable) and not isinstance(value, str) and not hasattr(value, "shape")


def _argument(parameter: Tensor, value: Any) -> core.Tensor:
    try:
        tensor = as_tensor(value, parameter.dtype)
    except ValueError as error:
        raise TypeError(f"The value for {parameter!r} must be a Tensor or a number, but got {value!r}.") from error
    check_in_graph(gcg(), **{f"for input '{parameter.name}'": tensor})
    if (tensor.shape, tensor.dtype) != (parameter.shape, parameter.dtype):
        raise OpError(
            f"The graph input {parameter!r} cannot take {tensor!r}: shape and dtype must be equal. "
            "Reshape or cast the argument, or create another graph for it."
        )
    return tensor._core
