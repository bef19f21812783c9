"""Quantising, dequantising, and products of quantised operands."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ipusim.ops.arithmetic import Round, clip
from ipusim.ops.convolution import conv
from ipusim.ops.elementwise import Equal, where
from ipusim.ops.float8 import saturating_cast
from ipusim.ops.gather import Gather
from ipusim.ops.matmul import matmul
from ipusim.ops.shape import Detach
from ipusim.types import FLOAT32, HALVES, INT32, check
from ipusim.value import Value, constant
from poprep.onnx.converters.convolution import add_bias, sliding
from poprep.onnx.converters.elementwise import from_axis
from poprep.onnx.registry import OnnxNode, converts, normalise_axis
from poprep.onnx.tensors import host_dtype


@converts("QuantizeLinear")
def quantise(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """Remember where the result came from, so that `dequantise` can pass a gradient back."""
    dtype = _named_dtype(node, "output_dtype", zero.dtype if zero else np.dtype(np.uint8))
    precision = _named_dtype(node, "precision", scale.dtype if scale.dtype in HALVES else FLOAT32)
    steps = (x.astype(precision) / _spread(node, Detach()(scale).astype(precision), x)).astype(FLOAT32)
    offset = _spread(node, zero.astype(FLOAT32), x) if zero else steps.lift(0)
    if "int" not in dtype.name:
        return saturating_cast(steps + offset, dtype, bool(node.get("saturate", 1)))
    levels = Round()(steps) + offset
    clipped = _clipped(levels, dtype)
    y = clipped.astype(dtype)
    if node.training:
        node.importer.unrounded[y] = where(Equal()(levels, clipped), steps, 0)
    return y


@converts("DequantizeLinear")
def dequantise(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """As in PyTorch's fake quantisation, the gradient ignores rounding, is 0 where clipped, and skips the scale."""
    dtype = _named_dtype(node, "output_dtype", scale.dtype)
    levels = x.astype(FLOAT32) - _spread(node, zero.astype(FLOAT32), x) if zero else x.astype(FLOAT32)
    if steps := node.importer.unrounded.get(x):
        levels = levels + (steps - Detach()(steps))
    return (levels * _spread(node, Detach()(scale).astype(FLOAT32), x)).astype(dtype)


@converts("MatMulInteger")
def integer_product(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return matmul(_centred(a, a_zero and _for_each_row(a_zero)), _centred(b, b_zero)).astype(INT32)


@converts("ConvInteger")
def integer_convolution(
    node: OnnxNode, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    filters = _centred(w, w_zero and from_axis(w_zero, 0, w))
    return conv(_centred(x, x_zero), filters, None, sliding(node), node.get("group", 1)).astype(INT32)


@converts("QLinearMatMul", "QLinearConv")
def quantised_product(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
) -> Value:
    check("int" in zero.dtype.name, f"{node.op_type} is supported for integers, but its result is {zero.dtype.name}.")
    a_scale, b_scale, scale = (Detach()(x).astype(FLOAT32) for x in (a_scale, b_scale, scale))
    if node.op_type == "QLinearMatMul":
        total, a_scale = integer_product(node, a, b, a_zero, b_zero), _for_each_row(a_scale)
    else:
        total = integer_convolution(node, a, b, a_zero, b_zero)
        total, b_scale = add_bias(node, total, bias) if bias else total, from_axis(b_scale, 1, total)
    levels = Round()(total.astype(FLOAT32) * (a_scale * b_scale / scale)) + zero.astype(FLOAT32)
    return _clipped(levels, zero.dtype).astype(zero.dtype)


def _named_dtype(node: OnnxNode, attribute: str, default: np.dtype) -> np.dtype:
    return host_dtype(node[attribute]) if node.get(attribute) else default


def _clipped(levels: Value, dtype: np.dtype) -> Value:
    limits = ml_dtypes.iinfo(dtype)
    return clip(levels, limits.min, limits.max)


def _centred(x: Value, zero: Value | None) -> Value:
    """Subtract the zero point. The result is float64, in which sums of products of small integers are exact."""
    return x.astype(np.float64) - zero.astype(np.float64) if zero else x.astype(np.float64)


def _for_each_row(x: Value) -> Value:
    return x.reshape((*x.shape, 1)) if x.rank == 1 and x.type.size > 1 else x


def _spread(node: OnnxNode, given: Value, x: Value) -> Value:
    """Make a scale or zero point broadcast to `x`. It is for the whole, for each slice along an axis, or for blocks."""
    if given.type.size == 1:
        return given.reshape(())
    axis, block = normalise_axis(node.get("axis", 1), x.rank), node.get("block_size", 0)
    length = x.shape[axis]
    expected = (*x.shape[:axis], -(-length // block), *x.shape[axis + 1 :]) if block > 0 else (length,)
    check(
        given.shape == expected,
        f"Along axis {axis} of {x.type}, a scale or zero point needs the shape {list(expected)}, not {given.type}.",
    )
    if block > 0:
        return Gather(axis)(given, constant(np.arange(length, dtype=INT32) // block))
    return from_axis(given, axis, x)
