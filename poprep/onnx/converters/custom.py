"""Finding a node's converter: a built-in one, ONNX's body, the `poprep.CustomOp` of its name, or an application's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import onnx

from ipusim.types import check
from ipusim.value import Value
from poprep.compiler.custom import user_ops
from poprep.onnx.converters.bodies import expand, has_body
from poprep.onnx.registry import CONVERTERS, ONNX, Converter, OnnxNode, schema_of


def converter_for(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Converter | None:
    """Return None for an op that cannot be run."""
    domain = node.domain or ONNX
    if converter := CONVERTERS.get((domain, node.op_type)):
        return converter
    if has_body(schema_of(node, opsets.get(domain, 1))):
        return expand
    if node.op_type in user_ops():
        return _custom
    from poprep.onnx.application_ops import APPLICATION_OPS  # Other models need not load these ops.

    return APPLICATION_OPS.get((domain, node.op_type))


def _custom(node: OnnxNode, *inputs: Value) -> tuple[Value, ...]:
    name, given = node.op_type, node.attributes
    op: Any = user_ops()[name]
    declared = [field.name for field in fields(op)]
    unknown = [key for key in given if key not in declared]
    check(not unknown, f"The custom op {name} has the attributes {declared}, but the node also gives {unknown}.")
    missing = [f.name for f in fields(op) if f.name not in given and f.default is f.default_factory is MISSING]
    check(not missing, f"The custom op {name} needs the attributes {missing}, which the node does not give.")
    check(all(inputs), f"The custom op {name} cannot have an input left out before one that is given.")
    outputs = op(**given).apply(*inputs)
    check(
        len(outputs) >= node.output_count,
        f"The node has {node.output_count} outputs, but {name}.infer gives the types of {len(outputs)}.",
    )
    return outputs
