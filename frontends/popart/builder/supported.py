"""Which ops a session can run."""

from __future__ import annotations

from dataclasses import dataclass

import onnx
from onnx.defs import OpSchema

from popart.builder.graphcore import AiGraphcoreOpset1
from popart.builder.methods import CONTEXT
from popart.builder.opsets import schemas
from popart.enums import DataType
from popart.tensorinfo import onnx_type
from poprep.onnx.converters.bodies import has_body
from poprep.onnx.model import OPSETS
from poprep.onnx.registry import CONVERTERS, GRAPHCORE, ONNX

_TENSOR_TYPES = {f"tensor({onnx.TensorProto.DataType.Name(onnx_type(kind)).lower()})": kind for kind in DataType}


@dataclass(frozen=True, order=True)
class OperatorIdentifier:
    """An op's domain, its type, and the opset in which it took this form."""

    domain: str
    type: str
    version: int

    def __str__(self) -> str:
        return f"{self.domain}.{self.type}:{self.version}"


@dataclass(frozen=True)
class Operand:
    """An input or output of an op, and the element types that ONNX allows for it."""

    name: str
    supportedTensors: list[DataType]


@dataclass(frozen=True)
class Attribute:
    """An attribute of an op. Its values are checked when a session is made, so the pattern matches anything."""

    supportedValuesRegex: str = ".*"


@dataclass(frozen=True)
class OpDefinition:
    """Only ONNX's own ops declare their inputs and outputs."""

    inputs: list[Operand]
    outputs: list[Operand]
    attributes: dict[str, Attribute]


def getSupportedOperationsDefinition(includeInternal: bool) -> dict[OperatorIdentifier, OpDefinition]:
    """Internal ops are those of ai.graphcore for which the Builder has no method."""
    found = {
        _identifier(schema): _definition(schema)
        for version in OPSETS
        for schema in schemas(version).values()
        if _is_supported(schema)
    }
    methods = {method.op_type: method.parameters for method in AiGraphcoreOpset1._methods().values()}
    for domain, op_type in CONVERTERS:
        if domain != ONNX and (domain != GRAPHCORE or op_type in methods or includeInternal):
            parameters = methods.get(op_type, {}) if domain == GRAPHCORE else {}
            names = [name for name, p in parameters.items() if p is not CONTEXT and name not in ("args", "num_outputs")]
            found[OperatorIdentifier(domain, op_type, 1)] = OpDefinition([], [], dict.fromkeys(names, Attribute()))
    return dict(sorted(found.items()))


def getSupportedOperations(includeInternal: bool) -> list[OperatorIdentifier]:
    """List each version of each op that a session can run. `includeInternal` adds those with no Builder method."""
    return list(getSupportedOperationsDefinition(includeInternal))


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    """List the ops of one of ONNX's opsets that a session cannot run."""
    return sorted(_identifier(schema) for schema in schemas(opsetVersion).values() if not _is_supported(schema))


def _is_supported(schema: OpSchema) -> bool:
    return (ONNX, schema.name) in CONVERTERS or has_body(schema)


def _identifier(schema: OpSchema) -> OperatorIdentifier:
    return OperatorIdentifier(ONNX, schema.name, schema.since_version)


def _definition(schema: OpSchema) -> OpDefinition:
    inputs, outputs = (
        [Operand(x.name, [kind for text, kind in _TENSOR_TYPES.items() if text in x.types]) for x in operands]
        for operands in (schema.inputs, schema.outputs)
    )
    return OpDefinition(inputs, outputs, dict.fromkeys(schema.attributes, Attribute()))
