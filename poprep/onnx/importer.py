"""Converting ONNX nodes to the nodes of a Graph."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import onnx

from ipusim.errors import popart_exception
from ipusim.graph import Graph, Ir, Node, Tensor
from ipusim.notes import Notes
from ipusim.op import as_tuple
from ipusim.ops.random import DeriveSeed
from ipusim.ops.shape import Assign, Identity
from ipusim.site import Site
from ipusim.types import INT32, TensorType, check
from ipusim.value import Value
from poprep.compiler.training.seeds import Seeds
from poprep.onnx.converters.custom import converter_for
from poprep.onnx.marks import notes_of, origin_of, site_of
from poprep.onnx.pytorch_notes import training_marks
from poprep.onnx.registry import ONNX, Converter, OnnxNode, add_note
from poprep.onnx.statics import Statics
from poprep.onnx.structure import describe, sorted_nodes
from poprep.onnx.tensors import attribute_value, narrowed, to_array


@dataclass(frozen=True)
class ImportSettings:
    """What the session's kind and options change in the way a model is read."""

    replicas: int = 1
    training: bool = False
    constant_weights: bool = False
    input_types: Mapping[str, TensorType] = field(default_factory=dict)
    """These replace what the model says of its inputs."""
    pipelining: bool = False
    strided_group_norm: bool = False
    narrow_integers: bool = True
    """Compute 64-bit integers as 32-bit ones, rather than refuse them."""
    shapes_only: bool = False
    """A Builder is asking for types, so what only a session refuses is let through."""


@dataclass
class _Scope:
    """The names of one ONNX graph, and the Graph that its nodes go to."""

    graph: Graph
    opsets: Mapping[str, int]
    parent: _Scope | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    """The calling node's notes, which the ops of its callee inherit."""
    counter: Tensor | None = None

    def chain(self) -> Iterator[_Scope]:
        yield self
        if self.parent:
            yield from self.parent.chain()


class Importer:
    """Converts ONNX nodes one at a time, and keeps track of their names, scopes and known values."""

    def __init__(self, settings: ImportSettings, opsets: Mapping[str, int]) -> None:
        self.settings = settings
        self.ir = Ir(settings.replicas)
        self.statics = Statics()
        self.slice_bounds: Collection[str] = ()
        """Tensors that only bound slices, so that a value too large for 32 bits may be clipped."""
        self.sequences: dict[Value, list[Value]] = {}
        """The tensors of each ONNX sequence, by the constant that stands for it."""
        self.unrounded: dict[Value, Value] = {}
        """For each quantised tensor, what it was before rounding. Its gradient goes there."""
        self._top = self._scope = _Scope(self.ir.add_graph("micro_batch"), opsets)
        self.seeds = Seeds(self.graph)
        self._named: set[Tensor] = set()
        self._captures: dict[Graph, dict[Tensor, Tensor]] = {}
        self._notes: Notes = {}

    @property
    def graph(self) -> Graph:
        """The Graph that ops are being added to."""
        return self._scope.graph

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors of the top-level graph, by their ONNX names."""
        return self._top.tensors

    def bind(self, name: str, tensor: Tensor) -> None:
        """Let `name` stand for a tensor in the present scope. At the top level, it becomes the tensor's id."""
        self._scope.tensors[name] = tensor
        if self._scope is not self._top:
            return
        if tensor.id != name:
            # An op's intermediate result may have been given the same name.
            if (holder := self.ir.tensors.get(name)) and holder not in self._named:
                holder.graph.rename(holder, f"{name}__part")
            tensor.graph.rename(tensor, name)
        self._named.add(tensor)

    def lookup(self, name: str) -> Tensor:
        scope = next((scope for scope in self._scope.chain() if name in scope.tensors), None)
        if scope is None:
            raise popart_exception(f"The tensor '{name}' is not an input, an initializer or the output of a node.")
        return self.capture(scope.tensors[name])

    def capture(self, tensor: Value) -> Tensor:
        """Make a tensor of an enclosing graph available here, as an input of each subgraph on the way."""
        return self._capture(cast(Tensor, tensor), self._scope)

    def overwrite(self, target: Value, value: Value) -> Tensor:
        """Write to a tensor of this graph or an enclosing one, through every subgraph on the way."""
        link = here = self.capture(target)
        while link in self.statics.outer:
            link.graph.by_ref.add(link)
            link = self.statics.outer[link]
        return self.graph.add(Assign(), [here, cast(Tensor, value)], writes=0).outputs[0]

    def new_seed(self) -> Value:
        """A seed that differs between ops, call sites and the iterations of every loop around them."""
        with self._top.graph.building():
            seed = self.seeds.derive()
        counters = [self.capture(scope.counter) for scope in self._scope.chain() if scope.counter]
        return DeriveSeed(0)(self.capture(seed), *counters) if counters else self.capture(seed)

    def count_iterations(self) -> Tensor:
        """Make the present subgraph a loop's body, by adding an input for the number of the iteration."""
        self._scope.counter = self.graph.add_input(f"{self.graph.name}/iteration", TensorType((), INT32))
        return self._scope.counter

    def convert(self, proto: onnx.NodeProto) -> None:
        """Add the node's ops, and bind its outputs."""
        try:
            self._convert(proto)
        except Exception as error:
            source = site_of(proto, {}, self.graph.site).source
            add_note(error, f"In {describe(proto)}{f', added at {source}' if source else ''}.")
            raise

    def inline(
        self, proto: onnx.GraphProto, arguments: Sequence[Value], opsets: Mapping[str, int] | None = None
    ) -> list[Tensor]:
        """Add the nodes of a subgraph to the present Graph, and return its outputs. A function has its own `opsets`."""
        check(
            len(arguments) == len(proto.input),
            f"The subgraph '{proto.name}' has {len(proto.input)} inputs, but it is given {len(arguments)}.",
        )
        with self._entering(self.graph, opsets):
            for tensor in proto.initializer:
                self.bind(tensor.name, self.graph.constant(narrowed(to_array(tensor), tensor.name), tensor.name))
            for declared, argument in zip(proto.input, arguments):
                self.bind(declared.name, cast(Tensor, argument))
            for node in sorted_nodes(proto.node):
                self.convert(node)
            return [self.lookup(output.name) for output in proto.output]

    @contextmanager
    def subgraph(self, name: str) -> Iterator[tuple[Graph, Collection[Tensor]]]:
        """Build a new Graph. Its caller must pass the captured tensors after the inputs that it adds first."""
        graph, site = self.ir.add_graph(name), self.graph.site
        captures = self._captures[graph] = {}
        with self._entering(graph), graph.building(site):
            yield graph, captures.keys()

    @contextmanager
    def _entering(self, graph: Graph, opsets: Mapping[str, int] | None = None) -> Iterator[None]:
        outer, notes = self._scope, self._notes
        self._scope = _Scope(graph, opsets or outer.opsets, outer, notes=notes)
        try:
            yield
        finally:
            self._scope, self._notes = outer, notes

    def _capture(self, tensor: Tensor, scope: _Scope) -> Tensor:
        if tensor.graph is scope.graph or scope.parent is None:
            return tensor
        outer = self._capture(tensor, scope.parent)
        if scope.parent.graph is scope.graph:
            return outer
        captures = self._captures[scope.graph]
        if outer not in captures:
            captures[outer] = scope.graph.add_input(f"{scope.graph.name}/{outer.id}", outer.type)
            self.statics.outer[captures[outer]] = outer
        return captures[outer]

    def _convert(self, proto: onnx.NodeProto) -> None:
        domain, graph, start = proto.domain or ONNX, self.graph, next(self.ir.serials)
        if (converter := converter_for(proto, self._scope.opsets)) is None:
            raise popart_exception(f"The op {domain}.{proto.op_type} is not supported.")
        attributes = {attribute.name: attribute_value(attribute) for attribute in proto.attribute}
        marks = {name: attributes.pop(name) for name in list(attributes) if name.startswith("__")}
        if self.settings.training:
            marks |= training_marks(proto)
        inputs = [self.lookup(name) if name else None for name in proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = OnnxNode(proto, self._scope.opsets.get(domain, 1), attributes, self, inputs, marks)
        notes = self._notes = self._scope.notes | notes_of(proto, marks)
        site = site_of(proto, marks, graph.site)
        with graph.building(site):
            outputs = _run(converter, node)
            for index, name in enumerate(proto.output):
                if name and index < len(outputs) and (output := outputs[index]) is not None:
                    # A converter may return its input, or one tensor twice, and each name needs its own.
                    shared = output in self._named or output in inputs
                    self.bind(name, self._copy(output) if shared else output)
        added, origin = _added_since(graph, start), origin_of(proto)
        for new in added:
            if new.site is site or new.site != Site():  # The ops that advance the seed belong to no node.
                new.origin, new.notes = new.origin or origin, notes | new.notes
        self.statics.fold(added)

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = cast(Tensor, Identity()(tensor))
        if (items := self.sequences.get(self.statics.origin(tensor))) is not None:
            self.sequences[copy] = items
        return copy


def _run(converter: Converter, node: OnnxNode) -> tuple[Tensor | None, ...]:
    (fewest, most), inputs = _arity(converter), node.inputs
    if schema := node.schema:
        most = schema.max_input if most == math.inf else most  # Some converters take more than ONNX does.
        for declared, x in zip(schema.inputs, inputs[:fewest]):
            required = declared.option == schema.FormalParameterOption.Single
            check(x is not None or not required, f"{node.op_type} needs its input '{declared.name}', which is empty.")
    check(len(inputs) >= fewest, f"{node.op_type} has invalid number of inputs {len(inputs)}. It needs {fewest}.")
    check(len(inputs) <= most, f"{node.op_type} has invalid number of inputs {len(inputs)}. It takes at most {most}.")
    try:
        return as_tuple(converter(node, *inputs))
    except (ValueError, LookupError, ArithmeticError) as error:
        _check_form(node)
        raise popart_exception(f"{node.op_type} cannot take {inputs} with {node.attributes}: {error}.") from error
    except (TypeError, AttributeError):
        _check_form(node)
        raise  # The node is well formed, so the fault is the converter's.


def _check_form(node: OnnxNode) -> None:
    """Refuse a node whose inputs or attribute types break its schema.

    Some such nodes convert and run, so this is called only after a converter has failed.
    """
    if (schema := node.schema) is None:
        return
    count, fewest = len(node.inputs), schema.min_input
    check(count >= fewest, f"{node.op_type} has invalid number of inputs {count}. It needs {fewest}.")
    for index, x in enumerate(node.inputs):
        declared = schema.inputs[min(index, len(schema.inputs) - 1)]
        optional = declared.option == schema.FormalParameterOption.Optional
        check(x is not None or optional, f"{node.op_type} needs its input '{declared.name}', which is empty.")
    for given in (attribute for attribute in node.proto.attribute if attribute.name in schema.attributes):
        actual = given.AttributeType.Name(given.type)
        wanted = schema.attributes[given.name].type.name  # type: ignore[attr-defined]
        check(actual == wanted, f"The attribute '{given.name}' of {node.op_type} must be {wanted}, but it is {actual}.")


@functools.cache
def _arity(converter: Converter) -> tuple[int, float]:
    parameters = list(inspect.signature(converter).parameters.values())[1:]
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), math.inf if variadic else len(positional)


def _added_since(graph: Graph, serial: int) -> list[Node]:
    return list(itertools.takewhile(lambda node: node.serial > serial, reversed(graph.nodes)))[::-1]
