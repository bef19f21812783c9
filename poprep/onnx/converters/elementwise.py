"""Elementwise arithmetic, comparison, logic and casts."""

from __future__ import annotations

import functools
import math
from typing import cast

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.graph import Tensor
from ipusim.op import OPS
from ipusim.ops import arithmetic, elementwise, float8, logic
from ipusim.ops.masked_softmax import expect_empty_lines
from ipusim.ops.shape import Identity
from ipusim.types import BOOL, FLOAT8S, check, is_float
from ipusim.value import Value, full
from poprep.onnx.registry import GRAPHCORE, ONNX, OnnxNode, converts, normalise_axis
from poprep.onnx.spelling import shape_text, tensor_id, type_name, versioned_type
from poprep.onnx.tensors import device_dtype, host_dtype


@converts("Abs", "Neg", "Sign", "Reciprocal", "Exp", "Log", "Ceil", "Floor", "Round", "Expm1", "Log1p")
@converts("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
@converts("Not", "IsNaN", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
@converts("Expm1", "Log1p", "Square", "Round", "Atan2", "Fmod", "Remainder", "Detach", domain=GRAPHCORE)
@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", domain=GRAPHCORE)
def same_name(node: OnnxNode, *inputs: Value) -> Value:
    return OPS[node.op_type]()(*inputs)


@converts("Sqrt")
def square_root(node: OnnxNode, x: Value) -> Value:
    """PopART also takes whole numbers. Their root is rounded down."""
    return elementwise.Sqrt()(x.astype(np.dtype(np.float64)) if x.dtype.kind in "biu" else x).astype(x.dtype)


@converts("Add", "Sub", "Mul", "Div", "Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "And", "Or", "Xor")
def binary(node: OnnxNode, a: Value, b: Value) -> Value:
    if a.dtype != b.dtype and not (node.op_type == "Mul" and elementwise.is_scaled_half(a.type, b.type)):
        raise popart_exception(
            f"Cast one input of {node.op_type} to the type of the other: np broadcasting failed on '{tensor_id(a)}' "
            f"and '{tensor_id(b)}', incompatible types {type_name(a.dtype)} and {type_name(b.dtype)} "
            f"(shapes {shape_text(a.shape)} and {shape_text(b.shape)})"
        )
    b = _legacy_broadcast(node, a, b)
    if any(1 != m != n != 1 for m, n in zip(a.shape[::-1], b.shape[::-1])):
        raise popart_exception(
            f"np broadcasting failed on 'Op({ONNX}.{node.op_type}, inputs=[{', '.join(node.proto.input)}])', frames "
            f"{list(a.shape)} and {list(b.shape)} are not aligned. From the right, lengths must be equal or 1."
        )
    return OPS[node.op_type]()(a, b)


@converts("Where")
def select(node: OnnxNode, condition: Value, a: Value, b: Value) -> Value:
    if node.training:
        for x in (a, b):
            expect_empty_lines(cast(Tensor, x))
    return elementwise.Where()(condition, a, b)


@converts("Pow")
def power(node: OnnxNode, x: Value, exponent: Value) -> Value:
    exponent = _legacy_broadcast(node, x, exponent)
    known = node.importer.statics.known(exponent)
    if node.training and not node.shapes_only and exponent.type.size == 1:
        # A fixed power is many times faster, and its gradient is one op.
        known = node.importer.statics.value_or_none(exponent, freeze=False)
    if known is not None and known.size == 1 and known.ndim <= x.rank:
        return arithmetic.power(x, known.item())
    return arithmetic.power(x, exponent)


@converts("Mod")
def modulo(node: OnnxNode, a: Value, b: Value) -> Value:
    return (arithmetic.Fmod() if node.get("fmod") else arithmetic.Remainder())(a, b)


@converts("Max", "Min", "Sum", "Mean")
def variadic(node: OnnxNode, *inputs: Value) -> Value:
    types = list(dict.fromkeys(str(x.type) for x in inputs))
    check(inputs, f"{node.op_type} needs at least one input.")
    check(
        len({x.dtype for x in inputs}) == 1 and (node.opset >= 8 or len(types) == 1),
        f"Inputs to {versioned_type(node)} do not all the same type & shape: they are {', '.join(types)}. They need "
        "one type, and before opset 8 one shape.",
    )
    if node.op_type in ("Max", "Min"):
        return functools.reduce(elementwise.Maximum() if node.op_type == "Max" else elementwise.Minimum(), inputs)
    total = functools.reduce(elementwise.Add(), map(elementwise.widened, inputs))
    return (total / len(inputs) if node.op_type == "Mean" else total).astype(inputs[0].dtype)


@converts("Clip")
def clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """PopART needs constant bounds. In the opsets that it lacks, they may also be computed."""
    bounds = {"min": node.get("min", -math.inf), "max": node.get("max", math.inf)}
    for name, bound, limit in (("min", low, elementwise.Maximum()), ("max", high, elementwise.Minimum())):
        if bound is None:
            continue
        check(bound.type.size == 1, f"{node.op_type} expected a single number, but got {bound.type}.")
        if (known := node.importer.statics.value_or_none(bound)) is not None:
            bounds[name] = known.item()
            continue
        check(
            node.opset > 11,
            f"Op {node.proto.name}({versioned_type(node)}), inputs=[{tensor_id(x)}] currently only supports constant "
            f"min/max parameters. Input '{name}' ({tensor_id(bound)}) has no data.",
        )
        x, bounds["min"] = limit(arithmetic.clip(x, bounds["min"]), bound.astype(x.dtype).reshape(())), -math.inf
    return arithmetic.clip(x, bounds["min"], bounds["max"])


@converts("IsInf")
def is_infinite(node: OnnxNode, x: Value) -> Value:
    match bool(node.get("detect_negative", 1)), bool(node.get("detect_positive", 1)):
        case True, True:
            return logic.IsInf()(x)
        case False, False:
            return full(x.shape, BOOL, False)
        case negative, _:
            return elementwise.Equal()(x, x.lift(-math.inf if negative else math.inf))


@converts("BitShift")
def bit_shift(node: OnnxNode, x: Value, bits: Value) -> Value:
    direction = node["direction"]
    check(direction in ("LEFT", "RIGHT"), f"The direction must be LEFT or RIGHT, but it is '{direction}'.")
    return (logic.ShiftLeft() if direction == "LEFT" else logic.ShiftRight())(x, bits)


@converts("Cast")
def cast_to(node: OnnxNode, x: Value) -> Value:
    dtype = device_dtype(host_dtype(node["to"]))
    check(node["to"] != onnx.TensorProto.STRING and dtype.kind != "c", f"An IPU has no type {type_name(dtype)}.")
    return _cast(node, x, dtype)


@converts("CastLike")
def cast_like(node: OnnxNode, x: Value, like: Value) -> Value:
    return _cast(node, x, like.dtype)


@converts("Pow2ScaleThenCast", "CastThenPow2Scale", domain=GRAPHCORE)
def scaled_cast(node: OnnxNode, x: Value, log2_scale: Value) -> Value:
    rule = float8.scale_to_float8 if node.op_type == "Pow2ScaleThenCast" else float8.scale_from_float8
    return rule(x, log2_scale, host_dtype(node["to"]))


@converts("BitwiseXnor", domain=GRAPHCORE)
def bitwise_xnor(node: OnnxNode, a: Value, b: Value) -> Value:
    return logic.BitwiseNot()(logic.BitwiseXor()(a, b))


@converts("NearbyInt", domain=GRAPHCORE)
def nearby_integer(node: OnnxNode, x: Value) -> Value:
    return arithmetic.Round()(x)


@converts("Nop", domain=GRAPHCORE)
def nothing(node: OnnxNode, x: Value) -> Value:
    return Identity()(x)


@converts("Scale", domain=GRAPHCORE)
def scale(node: OnnxNode, x: Value) -> Value:
    return x * node["scale"] if is_float(x.dtype) else arithmetic.scale(x, node["scale"])


@converts("ScaledAdd", "AddLhsInplace", domain=GRAPHCORE)
def scaled_add(node: OnnxNode, x: Value, y: Value, a: Value | None = None, b: Value | None = None) -> Value:
    return arithmetic.scaled_add(x, y, a or node.get("scale0", 1), b or node.get("scale1", 1))


@converts("IncrementMod", domain=GRAPHCORE)
def increment_mod(node: OnnxNode, x: Value) -> Value:
    return arithmetic.increment_mod(x, node["increment"], node["modulus"])


@converts("CopyVarUpdate", domain=GRAPHCORE)
def copy_into_variable(node: OnnxNode, variable: Value, x: Value) -> Value:
    return node.importer.overwrite(variable, x)


def from_axis(x: Value, axis: int, target: Value) -> Value:
    """Reshape `x` so that it broadcasts against `target` with its first axis on `axis`."""
    trailing = target.rank - normalise_axis(axis, target.rank) - x.rank
    check(trailing >= 0, f"{x.type} does not fit into {target.type} from axis {axis} on.")
    return x.reshape((*x.shape, *(1,) * trailing))


def _cast(node: OnnxNode, x: Value, dtype: np.dtype) -> Value:
    """As in PopART, a cast of an IPU's two float8 types needs a scale. The other float8 types follow ONNX."""
    if dtype == x.dtype or dtype in FLOAT8S or not dtype.name.startswith("float8"):
        return float8.plain_cast(x, dtype)
    check("e8m0" not in dtype.name, f"A cast to {type_name(dtype)} is not supported. Store the scales in that type.")
    return float8.saturating_cast(x, dtype, bool(node.get("saturate", 1)))


def _legacy_broadcast(node: OnnxNode, a: Value, b: Value) -> Value:
    """Before opset 7, attributes say where the second input's axes lie among the first's."""
    return from_axis(b, node["axis"], a) if node.get("broadcast") and "axis" in node.attributes and b.rank else b
