"""Converters: one function per ONNX op, which builds it from our ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.types import check
from ipusim.value import Value
from poprep.compiler.evaluation import NotStatic

if TYPE_CHECKING:
    from poprep.onnx.importer import Importer

ONNX = "ai.onnx"
GRAPHCORE = "ai.graphcore"

Converter = Callable[..., Value | Sequence[Value | None]]
"""Takes the `OnnxNode` and its inputs, with None for one that is left out, and returns its outputs."""
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*op_types: str, domain: str = ONNX) -> Callable[[C], C]:
    """Register a converter for all versions of these ops. `node.opset` tells it which one it has."""

    def register(converter: C) -> C:
        for op_type in op_types:
            if (earlier := CONVERTERS.setdefault((domain, op_type), converter)) is not converter:
                raise popart_exception(
                    f"{domain}.{op_type} has a converter already, in {earlier.__module__}. Change that one, or give "
                    "the new op another name."
                )
        return converter

    return register


@dataclass
class OnnxNode:
    """A converter's view of one node: its attributes, its opset, and the import that it is part of."""

    proto: onnx.NodeProto
    opset: int
    attributes: dict[str, Any]
    """As Python values: strings are decoded, lists are tuples and tensors are arrays."""
    importer: Importer
    inputs: Sequence[Value | None]
    marks: dict[str, Any]
    """The attributes that PopART adds, whose names start with two underscores."""

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return schema_of(self.proto, self.opset)

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    @property
    def training(self) -> bool:
        return self.importer.settings.training

    @property
    def shapes_only(self) -> bool:
        return self.importer.settings.shapes_only

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def __getitem__(self, name: str) -> Any:
        check(name in self.attributes, f"The attribute '{name}' is required.")
        return self.attributes[name]

    def static(self, x: Value) -> np.ndarray:
        """The value of an input that must be known now, such as a shape. Initializers behind it become constants."""
        try:
            return self.importer.statics.value(x)
        except NotStatic as cause:
            error = popart_exception(
                f"Need the value of the {self._describe_input(x)} to determine the output shape, but was unable "
                f"because [Tensor::getDataViaGraphTraversal] Could not work out tensor data for {cause.tensor.id}."
            )
            add_note(error, "It is known only when the model runs. Make it a constant or an initializer.")
            raise error from None

    def seed(self) -> Value:
        """A seed of this op's own, which differs between replicas and micro-batches."""
        return self.importer.seed()

    def _describe_input(self, x: Value) -> str:
        domain, index = self.proto.domain or ONNX, next((i for i, y in enumerate(self.inputs) if y is x), 0)
        if (schema := self.schema) is None:
            return f"{domain}.{self.op_type}:{self.opset} input {index}"
        name = schema.inputs[min(index, len(schema.inputs) - 1)].name
        return f"{domain}.{self.op_type}:{schema.since_version} input '{name}'"


def schema_of(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    """ONNX's definition of the node's op in this version of its domain, if there is one."""
    key = node.op_type, opset, "" if node.domain == ONNX else node.domain
    return onnx.defs.get_schema(*key) if onnx.defs.has(*key) else None


def add_note(error: Exception, note: str) -> None:
    """Show `note` in the traceback. Programs compare the message itself with PopART's, so it stays as it is."""
    vars(error).setdefault("__notes__", []).append(note)


def normalise_axis(axis: int, rank: int) -> int:
    """Make an axis non-negative, and refuse one that is out of range."""
    check(rank, f"Axis {axis} is out of range: a scalar has no axes.")
    check(-rank <= axis < rank, f"Axis {axis} is out of range: a tensor of rank {rank} has axes {-rank} to {rank - 1}.")
    return int(axis) % rank
