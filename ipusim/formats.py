"""Number formats. Inside the engine float16 and float8 values are carried in float32, rounded after each op.

NumPy's float16 arithmetic is far slower than float32 (170 times, for matmul), so kernels never see it.
"""

from __future__ import annotations

from typing import Literal

import ml_dtypes
import numpy as np

from ipusim import kernels
from ipusim.types import FLOAT8S, FLOAT16, FLOAT32
from ipusim.types import carrier as carrier

Overflow = Literal["clip", "nan"]
"""What a finite result beyond float16's range becomes. An IPU never makes an infinity of it."""

HALF_MAX = 65504.0
_EXPONENT = np.uint32(0x7F800000)
_SMALLEST_NORMAL = np.float32(2.0**-14).view(np.uint32)
_TOP_BINADE = np.float32(2.0**15).view(np.uint32)


def round_to(x: np.ndarray, dtype: np.dtype, overflow: Overflow = "clip") -> np.ndarray:
    """Round a carrier array to the nearest values of `dtype`, ties to even. `x` is left as it is."""
    if dtype == FLOAT16:
        return kernels.round_to_half(x, overflow)
    return x.astype(dtype).astype(FLOAT32) if dtype in FLOAT8S else x


def to_float8(x: np.ndarray, dtype: np.dtype, log2_scale: int | np.ndarray, nan_on_overflow: bool) -> np.ndarray:
    """Multiply by 2**log2_scale and narrow to float8. An infinity gives NaN whatever `nan_on_overflow` says."""
    scaled = np.ldexp(x.astype(np.float64), log2_scale)
    if not nan_on_overflow:
        largest = float(ml_dtypes.finfo(dtype).max)
        scaled = np.where(np.isfinite(scaled), np.clip(scaled, -largest, largest), scaled)
    return scaled.astype(dtype)


def half_spacing(x: np.ndarray) -> np.ndarray:
    """The distance between the float16 values on either side of each float32 in `x`."""
    binade = np.clip(x.view(np.uint32) & _EXPONENT, _SMALLEST_NORMAL, _TOP_BINADE)
    return binade.view(FLOAT32) * np.float32(2.0**-10)
