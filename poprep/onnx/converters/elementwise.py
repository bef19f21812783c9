"""Elementwise ops."""

from __future__ import annotations

from ipusim.op import OPS
from ipusim.value import Value
from poprep.onnx.registry import OnnxNode, converts


@converts("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Exp", "Log", "Relu", "Equal", "Greater", "Less", "Where")
def same_name(node: OnnxNode, *inputs: Value) -> Value:
    return OPS[node.op_type]()(*inputs)
