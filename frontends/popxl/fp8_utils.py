"""float8 on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipusim.arrays import array_of
from ipusim.formats import to_float8
from ipusim.types import is_float
from poprep.addons.float8_scale import LARGEST_SCALE, best_scale_for
from popxl import dtypes

max_scaling_bias = LARGEST_SCALE
min_scaling_bias = -LARGEST_SCALE


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    """Multiply by `2**log2_scale`, then narrow to float8. Overflow gives NaN, or else the largest value."""
    target = _float8(dtype)
    _check_scale(log2_scale)
    narrow = to_float8(_real(src), target._core, log2_scale, nan_on_overflow)
    return np.asarray(narrow, order="C").view(target.as_numpy())


def host_pow2scale_cast_from_fp8(src: np.ndarray, dtype: dtypes.dtype | None = None, log2_scale: int = 0) -> np.ndarray:
    """Widen float8, to float32 by default, then multiply by `2**log2_scale`."""
    source, target = dtypes.dtype.as_dtype(src), dtypes.dtype.as_dtype(dtype or dtypes.float32)
    if not source._is_float8 or not is_float(target._core):
        raise RuntimeError(f"Expected a cast from float8 to float16, float32 or float64, not {source} to {target}.")
    _check_scale(log2_scale)
    return np.asarray(np.ldexp(np.asarray(src).view(source._core).astype(np.float64), log2_scale), target._numpy)


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """Return the `log2_scale` with the least squared error, estimated from a histogram of the exponents.

    If several scales are equally good, this is the middle one.
    """
    return best_scale_for(_real(src), _float8(dtype)._core)


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype | None = None) -> tuple[np.floating, int]:
    """Return the mean squared error of a cast with the scale that `host_fp8_mse_scale_pb` finds, and that scale."""
    scale = host_fp8_mse_scale_pb(src, dtype)
    narrow = host_pow2scale_cast_to_fp8(src, dtype, scale, nan_on_overflow=False)
    return np.mean(np.square(host_pow2scale_cast_from_fp8(narrow, dtypes.float64, -scale) - _real(src))), scale


def _real(src: Any) -> np.ndarray:
    array = array_of(src)
    if array.dtype.kind not in "fiub" and not is_float(array.dtype):
        raise RuntimeError(f"Only real numbers can be cast to float8, but got {array.dtype}. Widen float8 data first.")
    return array


def _float8(dtype: dtypes.dtype | None) -> dtypes.dtype:
    if dtype is None or not dtypes.dtype.as_dtype(dtype)._is_float8:
        raise RuntimeError(f"dtype must be popxl.float8_143 or popxl.float8_152, but got {dtype}.")
    return dtypes.dtype.as_dtype(dtype)


def _check_scale(log2_scale: int) -> None:
    if not -32 <= log2_scale < 32:
        raise ValueError(f"log2_scale must lie in [-32, 32), but got {log2_scale}.")
