"""Ops on shapes and constants."""

from __future__ import annotations

from ipusim.value import Value, constant
from poprep.onnx.registry import OnnxNode, converts
from poprep.onnx.tensors import narrowed


@converts("Identity")
def identity(node: OnnxNode, x: Value) -> Value:
    return x


@converts("Constant")
def constant_value(node: OnnxNode) -> Value:
    return constant(narrowed(node["value"], node.proto.output[0]))
