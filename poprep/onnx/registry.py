"""Converters: one function per ONNX op, which builds it from our ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import onnx

from ipusim.types import check
from ipusim.value import Value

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
        CONVERTERS.update({(domain, op_type): converter for op_type in op_types})
        return converter

    return register


@dataclass
class OnnxNode:
    proto: onnx.NodeProto
    opset: int
    attributes: dict[str, Any]
    """As Python values: strings are decoded, lists are tuples and tensors are arrays."""
    importer: Importer

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    @property
    def training(self) -> bool:
        return self.importer.settings.training

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def __getitem__(self, name: str) -> Any:
        check(name in self.attributes, f"The attribute '{name}' is required.")
        return self.attributes[name]

    def static(self, x: Value) -> np.ndarray:
        """The value of an input that must be known now, such as a shape. Initializers behind it become constants."""
        return self.importer.static_value(x)

    def seed(self) -> Value:
        """A seed of this op's own, which differs between replicas and micro-batches."""
        return self.importer.new_seed()


def normalise_axis(axis: int, rank: int) -> int:
    check(-rank <= axis < rank, f"Axis {axis} is out of range: a tensor of rank {rank} has axes {-rank} to {rank - 1}.")
    return int(axis) % rank
