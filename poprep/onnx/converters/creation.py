"""Ops whose result is known when the model is imported."""

from __future__ import annotations

import math

import numpy as np
import onnx

from ipusim.types import FLOAT32, INT32, check
from ipusim.value import Value, constant, full, zeros_like
from poprep.onnx.operands import integers, scalar
from poprep.onnx.registry import GRAPHCORE, OnnxNode, converts
from poprep.onnx.tensors import device_dtype, host_dtype, narrowed

_CONSTANT_FORMS = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@converts("Constant")
def constant_value(node: OnnxNode) -> Value:
    check(len(node.attributes) == 1, f"A Constant needs exactly one attribute, but has {list(node.attributes)}.")
    ((form, value),) = node.attributes.items()
    check(form in _CONSTANT_FORMS, f"The Constant op attribute '{form}' is not supported.")
    name = node.proto.output[0]
    return constant(narrowed(np.asarray(value, _CONSTANT_FORMS[form]), name, name in node.importer.slice_bounds))


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    value = narrowed(node.get("value", np.zeros((), FLOAT32)), node.proto.output[0])
    check(value.size == 1, f"The value of ConstantOfShape must have one element, but it has {value.size}.")
    return full(integers(node, shape), value.dtype, value.item())


@converts("Shape")
def shape_of(node: OnnxNode, x: Value) -> Value:
    return constant(np.array(x.shape[node.get("start") : node.get("end")], INT32))


@converts("Size")
def size_of(node: OnnxNode, x: Value) -> Value:
    return constant(np.array(x.type.size, INT32))


@converts("Range")
def range_of(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = (scalar(node, x) for x in (start, limit, delta))
    check(step, f"A Range from {first} to {last} needs a delta other than 0.")
    return constant((first + np.arange(math.ceil((last - first) / step)) * step).astype(start.dtype))


@converts("EyeLike")
def eye_like(node: OnnxNode, x: Value) -> Value:
    check(x.rank == 2, f"EyeLike takes a matrix, but got {x.type}.")
    dtype = device_dtype(host_dtype(node["dtype"])) if node.get("dtype") else x.dtype
    return constant(np.eye(x.shape[0], x.shape[1], node.get("k", 0), dtype))


@converts("NonZero")
def non_zero(node: OnnxNode, x: Value) -> Value:
    """Only of constants, since the shape depends on the values. Before opset 11, exporters write ranges with it."""
    return constant(np.array(np.nonzero(np.atleast_1d(node.static(x))), INT32))


@converts("Init", "Zeros", domain=GRAPHCORE)
def init(node: OnnxNode) -> Value:
    """Memory that is left uninitialised is zeroed too, so that results repeat."""
    return full(node.get("shape", ()), _named_dtype(node["data_type"]), 0)


@converts("ZerosLike", "UnaryZeroGrad", domain=GRAPHCORE)
def zeros_shaped_like(node: OnnxNode, x: Value) -> Value:
    return zeros_like(x)


def _named_dtype(name: str) -> np.dtype:
    onnx_name = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}.get(name, name)
    known = onnx_name != "UNDEFINED" and onnx_name in onnx.TensorProto.DataType.keys()  # noqa: SIM118  # Not a dict.
    check(known, f"Unknown data type {name!r}. Use a member of popart.DataType.")
    return device_dtype(host_dtype(onnx.TensorProto.DataType.Value(onnx_name)))
