"""How a gradient graph connects to its forward graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ipusim import graph as core
from popart import bindings as _ir
from popart.bindings import ExpectedConnectionType
from poprep.compiler.autodiff import Derivative
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo
from popxl.tensor import Tensor

_VALUE, _GRADIENT = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad


@dataclass(frozen=True)
class ExpectedConnection:
    """An input or output of a gradient graph: a tensor of the forward graph, or its gradient."""

    fwd_tensor: Tensor
    connection_type: ExpectedConnectionType

    @classmethod
    def _from_pb(cls, graph: _ir.Graph, connection: _ir.ExpectedConnection) -> ExpectedConnection:
        return cls(Graph._from_pb(graph).get_tensor(connection.fwdId), connection.type)

    @property
    def _pb_ec(self) -> _ir.ExpectedConnection:
        return _ir.ExpectedConnection(self.fwd_tensor.id, self.connection_type)


@dataclass(frozen=True, eq=False, repr=False)
class GradGraphInfo:
    """The result of `autodiff`: the gradient `graph`, and how it connects to `forward_graph`."""

    graph: Graph
    forward_graph: Graph
    expected_inputs: tuple[ExpectedConnection, ...]
    """For each input of `graph`. The gradients come first."""
    expected_outputs: tuple[ExpectedConnection, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The forward graph's tensors that `graph` takes, or takes the gradients of."""
        return tuple(connection.fwd_tensor for connection in self.expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The forward graph's inputs whose gradients `graph` returns."""
        return tuple(connection.fwd_tensor for connection in self.expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The activations of one forward call, as the `inputs_dict` for a call of `graph`."""
        _check_site(fwd_call_info, self.forward_graph)
        return {
            parameter: fwd_call_info.graph_to_parent(connection.fwd_tensor)
            for parameter, connection in zip(self.graph.inputs, self.expected_inputs)
            if connection.connection_type is _VALUE
        }

    def fwd_graph_ins_to_grad_parent_outs(self, grad_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Map the forward graph's inputs to their gradients from one call of `graph`."""
        _check_site(grad_call_info, self.graph)
        return dict(zip(self.outputs, grad_call_info.outputs))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Map the arguments of one forward call to their gradients from one call of `graph`."""
        _check_site(fwd_call_info, self.forward_graph)
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(x): gradient for x, gradient in gradients.items()}

    def __repr__(self) -> str:
        fields = ("graph", "forward_graph", "expected_inputs", "expected_outputs")
        return "GradGraphInfo[\n" + ",\n".join(f"  {name}={getattr(self, name)}" for name in fields) + "\n]"

    @property
    def _expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        return self.expected_inputs

    @classmethod
    def _from_pb(cls, ir: _ir.Ir, forward: _ir.Graph, info: _ir.BwdGraphInfo) -> GradGraphInfo:
        inputs, outputs = (
            tuple(ExpectedConnection._from_pb(forward, connection) for connection in connections)
            for connections in (info.expectedInputs, info.expectedOutputs)
        )
        return cls(Graph._from_pb(ir.getGraph(info.bwdGraphId)), Graph._from_pb(forward), inputs, outputs)

    @classmethod
    def _from_derivative(cls, graph_of: Callable[[core.Graph], Graph], derivative: Derivative) -> GradGraphInfo:
        def connections(tensors: Iterable[core.Tensor], kind: ExpectedConnectionType) -> tuple[ExpectedConnection, ...]:
            return tuple(ExpectedConnection(Tensor(tensor), kind) for tensor in tensors)

        inputs = connections(derivative.provided, _GRADIENT) + connections(derivative.saved, _VALUE)
        outputs = connections(derivative.required, _GRADIENT)
        return cls(graph_of(derivative.graph), graph_of(derivative.forward), inputs, outputs)

    def _to_derivative(self) -> Derivative:
        provided, saved = (
            [connection.fwd_tensor._core for connection in self.expected_inputs if connection.connection_type is kind]
            for kind in (_GRADIENT, _VALUE)
        )
        if [*provided, *saved] != [tensor._core for tensor in self.inputs]:
            raise ValueError(f"{self.graph!r} must take all its gradients first, then the forward values.")
        return Derivative(self.forward_graph._core, self.graph._core, provided, saved, [x._core for x in self.outputs])


def _check_site(site: CallSiteInfo, graph: Graph) -> None:
    if site.called_graph != graph:
        raise TypeError(f"Expected the site of a call of {graph!r}, but got one of {site.called_graph!r}.")
