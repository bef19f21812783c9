"""Changes of dtype."""

from __future__ import annotations

from ipusim.ops import float8
from popxl import dtypes
from popxl.building import apply, as_tensor
from popxl.tensor import Tensor

__all__ = ["cast", "pow2scale_cast_from_fp8", "pow2scale_cast_to_fp8"]


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Convert to `data_type`. Floats become integers by truncation. float8 has casts of its own."""
    target = dtypes.dtype.as_dtype(data_type)
    if t.dtype._is_float8 or target._is_float8:
        raise TypeError(
            f"Cannot cast {t.dtype} to {target} without a scale. Use pow2scale_cast_to_fp8 or pow2scale_cast_from_fp8."
        )
    return apply(lambda x: x.astype(target._core), t=t)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Multiply by `2**log2_scale`, an int32 scalar in [-32, 32), then narrow to float8."""
    _check_types(narrow=data_type, wide=t.dtype)
    scale = as_tensor(log2_scale, dtypes.int32)
    return apply(lambda x, s: float8.scale_to_float8(x, s, data_type._core), t=t, log2_scale=scale)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Widen float8, then multiply by `2**log2_scale`, an int32 scalar in [-32, 32)."""
    _check_types(narrow=t.dtype, wide=data_type)
    scale = as_tensor(log2_scale, dtypes.int32)
    return apply(lambda x, s: float8.scale_from_float8(x, s, data_type._core), t=t, log2_scale=scale)


def _check_types(narrow: dtypes.dtype, wide: dtypes.dtype) -> None:
    if not narrow._is_float8 or wide not in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
        raise TypeError(
            f"A scaled cast needs float8_143 or float8_152 on its narrow side and float16 or float32 on its wide side, "
            f"but got {narrow} and {wide}. Use cast for other types."
        )
