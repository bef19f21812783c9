"""Ops that ONNX defines in terms of other ops. Their function bodies are inlined, which gives them gradients too."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx.defs import OpSchema

from ipusim.types import check
from ipusim.value import Value
from poprep.onnx.functions import bind_attributes
from poprep.onnx.registry import ONNX, OnnxNode
from poprep.onnx.structure import all_nodes
from poprep.onnx.tensors import type_proto


def has_body(schema: OpSchema | None) -> bool:
    """Tell whether ONNX defines this op in terms of others."""
    return bool(schema and _versions(schema))


def expand(node: OnnxNode, *inputs: Value | None) -> Sequence[Value | None]:
    """The converter of every op that has a body and no converter of its own."""
    schema = node.schema
    assert schema
    unknown = sorted(node.attributes.keys() - schema.attributes.keys())
    check(not unknown, f"{node.op_type} has the attributes {sorted(schema.attributes)}, but is also given {unknown}.")
    for name in (name for name, declared in schema.attributes.items() if declared.required):
        check(name in node.attributes, f"The attribute '{name}' is required.")
    check(
        len(inputs) >= schema.min_input and all(inputs[: schema.min_input]),
        f"{node.op_type} needs its inputs {[x.name for x in schema.inputs[: schema.min_input]]}.",
    )
    function = _function(node, schema, inputs)
    given = {name: x for name, x in zip(function.input, inputs) if x is not None}
    wanted = [name for name, outer in zip(function.output, node.proto.output) if outer]
    graph = onnx.GraphProto(
        name=node.op_type,
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in given],
        output=[onnx.ValueInfoProto(name=name) for name in wanted],
    )
    _specialise(graph, node, schema, absent=set(function.input) - given.keys())
    opsets = {entry.domain or ONNX: entry.version for entry in function.opset_import}
    results = dict(zip(wanted, node.importer.inline(graph, list(given.values()), opsets)))
    return [results.get(name) for name in function.output]


def _versions(schema: OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def _function(node: OnnxNode, schema: OpSchema, inputs: Sequence[Value | None]) -> onnx.FunctionProto:
    """The newest body that the model's opset allows. Many depend on the node's attributes and input types."""
    versions = _versions(schema)
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    types = [(type_proto(x.type) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
    types += [b""] * (len(node.proto.input) - len(types))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        text = build(version, node.proto.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(text)
    listed = ", ".join(str(x.type) if x else "none" for x in inputs)
    check(function.node, f"ONNX does not define {node.op_type} for the inputs {listed} with {node.attributes}.")
    return function


def _specialise(graph: onnx.GraphProto, node: OnnxNode, schema: OpSchema, absent: set[str]) -> None:
    """Fill in the attributes that the body takes from the node, and leave out the inputs that the node does."""
    values = {name: declared.default_value for name, declared in schema.attributes.items()}
    values |= {attribute.name: attribute for attribute in node.proto.attribute}
    for inner in list(all_nodes(graph.node)):
        inner.name = node.proto.name
        inner.input[:] = ["" if name in absent else name for name in inner.input]
    bind_attributes(graph.node, values)
