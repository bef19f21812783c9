"""Casts to and from float8. Both directions multiply by `2**log2_scale`, so a round trip needs opposite signs."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.formats import to_float8
from ipusim.graph import Ir
from ipusim.ops.arithmetic import clip
from ipusim.ops.elementwise import Elementwise, widened
from ipusim.types import FLOAT8S, FLOAT32, INT32, TensorType, check, is_float
from ipusim.value import Value, full


class Log2Scale(Elementwise):
    """A scale as the device holds it, in 6 bits. One outside [-32, 32) is an error, or wraps round if not `checked`."""

    checked: bool = True
    differentiable = False

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        (scale,) = inputs
        check(scale.dtype == INT32 and not scale.rank, f"log2_scale must be an int32 scalar, but it is {scale}.")
        return INT32

    def compute(self, scale: np.ndarray) -> np.ndarray:
        held = (scale + 32) % 64 - 32
        if self.checked and (outside := scale[held != scale]).size:
            raise poplar_application_runtime_error(
                f"log2_scale must lie in [-32, 32), but it is {outside[0]}. To let it wrap round instead, turn off the "
                "session option throwIfLog2ScaleTensorNotInRange."
            )
        return held


class ScaledCast(Elementwise):
    """Multiplies by a power of two and rounds once. A value too large for float8 becomes NaN."""

    dtype: np.dtype

    def result_dtype(self, *inputs: TensorType) -> np.dtype:
        return self.dtype

    def compute(self, x: np.ndarray, log2_scale: np.ndarray) -> np.ndarray:
        if self.dtype in FLOAT8S:
            return to_float8(x, self.dtype, log2_scale, nan_on_overflow=True).astype(x.dtype)
        return np.ldexp(x, log2_scale)


def scale_to_float8(x: Value, log2_scale: Value, dtype: np.dtype) -> Value:
    """Multiply a float by `2**log2_scale`, and round it to float8."""
    check(is_float(x.dtype) and dtype in FLOAT8S, f"Expected a cast from a float to float8, not {x.dtype} to {dtype}.")
    return ScaledCast(dtype)(x, Log2Scale()(log2_scale))


def scale_from_float8(x: Value, log2_scale: Value, dtype: np.dtype) -> Value:
    """Widen float8 to `dtype`, and multiply it by `2**log2_scale`."""
    check(x.dtype in FLOAT8S and is_float(dtype), f"Expected a cast from float8 to a float, not {x.dtype} to {dtype}.")
    return ScaledCast(dtype)(x, Log2Scale()(log2_scale))


def plain_cast(x: Value, dtype: np.dtype) -> Value:
    """A user's cast, which refuses float8."""
    check(
        x.dtype not in FLOAT8S and dtype not in FLOAT8S,
        f"A cast from {x.dtype} to {dtype} needs a scale. Use pow2scale_cast_to_fp8 or pow2scale_cast_from_fp8.",
    )
    return x.astype(dtype)


def saturating_cast(x: Value, dtype: np.dtype, saturate: bool = True) -> Value:
    """ONNX's cast to a float of 8 bits or fewer. With `saturate`, what is too large becomes the largest value."""
    x = x if is_float(x.dtype) else x.astype(FLOAT32)
    if saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = clip(widened(x), -largest, largest)
    return ScaledCast(dtype)(x, full((), INT32, 0)) if dtype in FLOAT8S else x.astype(dtype)


def set_scale_checks(ir: Ir, checked: bool) -> None:
    """Apply the option throwIfLog2ScaleTensorNotInRange, which may change after the ops were added."""
    for graph in ir.graphs.values():
        for node in graph.nodes:
            if isinstance(node.op, Log2Scale):
                node.op = Log2Scale(checked)
