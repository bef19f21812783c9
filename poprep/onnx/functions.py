"""Inlining the functions that a model defines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx
import onnx.inliner

from ipusim.types import check
from poprep.onnx.structure import all_nodes


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with each call of a function replaced by its body."""
    if not model.functions:
        return model
    if any(function.attribute_proto for function in model.functions):
        model = _with_defaults(model)
    return onnx.inliner.inline_local_functions(model)


def _with_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner ignores a function's default attributes, so give each call a function of its own that has none.

    One function would not do: whether a nested call is given an attribute can depend on the outer call.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.functions[:]
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    def bind_calls(nodes: Iterable[onnx.NodeProto], callers: tuple[tuple[str, str, str], ...]) -> None:
        for call in list(all_nodes(nodes)):
            if (key := (call.domain, call.op_type, call.overload)) in functions:
                check(key not in callers, f"The function {call.op_type} calls itself, which ONNX does not allow.")
                body = result.functions.add()
                body.CopyFrom(functions[key])
                body.name = call.op_type = f"{body.name}_{len(result.functions)}"
                bind_attributes(body.node, {x.name: x for x in (*body.attribute_proto, *call.attribute)})
                bind_calls(body.node, (*callers, key))

    bind_calls(result.graph.node, ())
    return result


def bind_attributes(nodes: Iterable[onnx.NodeProto], values: Mapping[str, onnx.AttributeProto]) -> None:
    """Fill in the attributes that a body takes from its call, and drop those that have no value."""
    for node in list(all_nodes(nodes)):
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            name, value = attribute.name, values.get(attribute.ref_attr_name)
            if value and value.type:
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                node.attribute.remove(attribute)
