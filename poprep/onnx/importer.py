"""Converting ONNX nodes to the nodes of a Graph."""

from __future__ import annotations

import functools
import inspect
import math
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import onnx

from ipusim.errors import popart_exception
from ipusim.graph import Tensor
from ipusim.notes import Notes
from ipusim.op import as_tuple
from ipusim.ops.shape import Assign, Identity
from ipusim.site import Site
from ipusim.types import TensorType, check
from ipusim.value import Value
from poprep.compiler.building import ModelBuilder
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
    """The names of one ONNX graph, and of those around it."""

    tensors: ChainMap[str, Tensor]
    opsets: Mapping[str, int]
    notes: Notes
    """The calling node's notes, which the ops of its callee inherit."""


class Importer(ModelBuilder):
    """Converts ONNX nodes one at a time, and keeps track of their names, scopes and known values."""

    def __init__(self, settings: ImportSettings, opsets: Mapping[str, int]) -> None:
        super().__init__(settings.replicas)
        self.settings = settings
        self.statics = Statics()
        self.slice_bounds: Collection[str] = ()
        """Tensors that only bound slices, so that a value too large for 32 bits may be clipped."""
        self.sequences: dict[Value, list[Value]] = {}
        """The tensors of each ONNX sequence, by the constant that stands for it."""
        self.unrounded: dict[Value, Value] = {}
        """For each quantised tensor, what it was before rounding. Its gradient goes there."""
        self.tensors: dict[str, Tensor] = {}
        """The tensors of the top-level graph, by their ONNX names."""
        self._top = self._scope = _Scope(ChainMap(self.tensors), opsets, {})
        self._named: set[Tensor] = set()
        self._notes: Notes = {}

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
        check(
            name in self._scope.tensors, f"The tensor '{name}' is not an input, an initializer or the output of a node."
        )
        return self._scope.tensors[name]

    def overwrite(self, target: Value, value: Value) -> Tensor:
        """Write to a tensor of this graph or an enclosing one."""
        return self.graph.add(Assign(), [cast(Tensor, target), cast(Tensor, value)], writes=0).outputs[0]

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
        outer, notes = self._scope, self._notes
        self._scope = _Scope(outer.tensors.new_child(), opsets or outer.opsets, notes)
        try:
            for tensor in proto.initializer:
                self.bind(tensor.name, self.graph.constant(narrowed(to_array(tensor), tensor.name), tensor.name))
            for declared, argument in zip(proto.input, arguments):
                self.bind(declared.name, cast(Tensor, argument))
            for node in sorted_nodes(proto.node):
                self.convert(node)
            return [self.lookup(output.name) for output in proto.output]
        finally:
            self._scope, self._notes = outer, notes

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
        notes = self._notes = self._scope.notes | notes_of(marks)
        site = site_of(proto, marks, graph.site)
        with graph.building(site):
            outputs = _run(converter, node)
            for index, name in enumerate(proto.output):
                if name and index < len(outputs) and (output := outputs[index]) is not None:
                    # A converter may return its input, or one tensor twice, and each name needs its own.
                    shared = output in self._named or output in inputs
                    self.bind(name, self._copy(output) if shared else output)
        added, origin = self.added_since(start), origin_of(proto)
        for new in added:
            if new.site is site or new.site != Site():  # The ops that advance the seed belong to no node.
                new.origin, new.notes = new.origin or origin, notes | new.notes
        self.statics.fold(added)

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = cast(Tensor, Identity()(tensor))
        if (items := self.sequences.get(tensor)) is not None:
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
