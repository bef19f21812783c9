"""`Builder.aiOnnx`: a method for each of ONNX's ops, derived from its schema."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import onnx
from onnx.defs import OpSchema

from ipusim.types import check
from popart.builder import methods
from popart.builder.methods import CONTEXT, INPUTS, OUTPUT_COUNT, Method, Opset, Parameter, Request
from popart.tensorinfo import onnx_type
from poprep.onnx.registry import ONNX
from poprep.onnx.tensors import attribute_value

if TYPE_CHECKING:
    from popart.builder.builder import Builder

defaultAiOnnxOpset = 10
defaultAiOnnxMlOpset = 1
defaultAiGraphcoreOpset = 1

_KINDS: dict[str, methods.Kind] = {
    "INT": methods.integer,
    "FLOAT": methods.real,
    "STRING": methods.string,
    "INTS": methods.integers,
    "FLOATS": methods.reals,
    "STRINGS": methods.strings,
    "TENSOR": methods.tensor,
    "GRAPH": methods.graph,
}
_PYTHON_KEYWORDS = {"And", "Or", "Not", "Xor", "If"}
_UNBOUNDED = 2**31 - 1


@functools.cache
def schemas(version: int) -> dict[str, OpSchema]:
    """Each op's schema in an opset, by op type."""
    history = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version)
    return {schema.name: schema for schema in history if not schema.domain and schema.since_version <= version}


class AiOnnx(Opset):
    """ONNX's ops, in lower case. Each takes a list of input ids and then the op's attributes, and returns an id.

    Ops that can have several outputs return a list. `And`, `Or`, `Not`, `Xor` and `If` have the prefix `logical_`.
    """

    _domain = ONNX

    @classmethod
    def _methods(cls) -> Mapping[str, Method]:
        return _methods_of(cls.version)

    def __str__(self) -> str:
        return f"AiOnnx{self.version}"


@functools.cache
def opset_class(version: int) -> type[AiOnnx]:
    """Return the class of one version of ONNX's ops."""
    members = {"version": version, "__module__": __name__, "__doc__": AiOnnx.__doc__}
    return type(f"AiOnnxOpset{version}", (AiOnnx,), members)


AiOnnxOpset6, AiOnnxOpset7, AiOnnxOpset8, AiOnnxOpset9, AiOnnxOpset10, AiOnnxOpset11 = map(opset_class, range(6, 12))


@functools.cache
def _methods_of(version: int) -> dict[str, Method]:
    return {
        ("logical_" if name in _PYTHON_KEYWORDS else "") + name.lower(): Method(
            name,
            _parameters(schema),
            schema.min_output,
            returns_list=schema.max_output > 1,
            prepare=functools.partial(_check_request, schema),
        )
        for name, schema in schemas(version).items()
    }


def _parameters(schema: OpSchema) -> dict[str, Parameter]:
    parameters = (INPUTS if schema.max_input else {}) | (OUTPUT_COUNT if schema.min_output != schema.max_output else {})
    if schema.name in ("Constant", "ConstantOfShape"):
        parameters["value"] = Parameter(methods.tensor)
        if "sparse_value" in schema.attributes:
            parameters["is_value_sparse"] = Parameter(bool, False)
    else:
        for attribute in sorted(schema.attributes.values(), key=lambda a: (not a.required, a.name)):
            if attribute.name != "auto_pad" and _type_name(attribute) in _KINDS:
                kind = onnx_type if (schema.name, attribute.name) == ("Cast", "to") else _KINDS[_type_name(attribute)]
                parameters[attribute.name] = Parameter(kind, _default(schema, attribute))
    return parameters | {"name" if schema.name == "If" else "debugContext": CONTEXT}


def _default(schema: OpSchema, attribute: OpSchema.Attribute) -> Any:
    if attribute.required:
        return methods.REQUIRED
    if _type_name(attribute).endswith("S"):
        return None if attribute.name == "axes" and schema.name.startswith("Reduce") else []
    if not attribute.default_value.name:
        return "" if _type_name(attribute) == "STRING" else None
    value = attribute_value(attribute.default_value)
    return round(value, 5) if isinstance(value, float) else value


def _check_request(schema: OpSchema, builder: Builder, request: Request) -> None:
    def span(fewest: int, most: int) -> str:
        return f"{fewest} or more" if most == _UNBOUNDED else f"between {fewest} and {most}"

    inputs, outputs = len(request.inputs), request.output_count
    check(
        schema.min_input <= inputs <= schema.max_input,
        f"{schema.name} has invalid number of inputs {inputs}. Must be {span(schema.min_input, schema.max_input)}.",
    )
    check(
        schema.min_output <= outputs <= schema.max_output,
        f"{schema.name} has an invalid number of outputs {outputs}. "
        f"Must be {span(schema.min_output, schema.max_output)}.",
    )
    check(
        not request.attributes.pop("is_value_sparse", False),
        "The attribute 'sparse_value' of Constant is not supported. Give the constant as a dense array.",
    )


def _type_name(attribute: OpSchema.Attribute) -> str:
    return onnx.AttributeProto.AttributeType.Name(int(attribute.type))  # type: ignore[call-overload]
