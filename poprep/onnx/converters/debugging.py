"""Printing and aborting."""

from __future__ import annotations

from ipusim.ops.debugging import FLOAT_FORMATS, Abort, PrintTensor
from ipusim.types import check
from ipusim.value import Value
from poprep.compiler import reserved
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts


@converts("PrintTensor", domain=GRAPHCORE)
def print_tensor(node: OnnxNode, x: Value) -> Value:
    title, name, float_format = node.get("title"), node.proto.input[0], node.get("floatFormat", 0)
    check(float_format in range(len(FLOAT_FORMATS)), f"floatFormat must index {FLOAT_FORMATS}, not be {float_format}.")
    gradient_title = f"{title}_gradient" if title else reserved.GRADIENT + name
    return PrintTensor(
        title or name,
        threshold=node.get("summariseThreshold", 1000),
        edge_items=node.get("edgeItems", 3),
        line_width=node.get("maxLineWidth", 75),
        digits=node.get("digits", 8),
        float_format=FLOAT_FORMATS[float_format],
        separator=node.get("separator", " "),
        brackets=(node.get("openBracket", "["), node.get("closeBracket", "]")),
        gradient_title=gradient_title if node.get("print_gradient", 1) else None,
    )(x)


@converts("Abort", domain=GRAPHCORE)
def abort(node: OnnxNode, *condition: Value) -> tuple[Value, ...]:
    return Abort().apply(*condition)
