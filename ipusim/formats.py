"""Rounding to the narrow formats of `types.FORMATS`. The engine carries them in float32, and rounds after each op.

NumPy's float16 arithmetic is far slower than float32 (170 times, for matmul), so kernels never see it.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from ipusim import kernels
from ipusim.types import FLOAT16, FLOAT32, FORMATS, HALVES

Overflow = Literal["clip", "nan"]
"""What a finite result beyond float16's range becomes. An IPU never makes an infinity of it; bfloat16 does."""

HALF_MAX = FORMATS[FLOAT16].largest


def round_to(x: np.ndarray, dtype: np.dtype, overflow: Overflow = "clip") -> np.ndarray:
    """Round a carrier array to the nearest values of `dtype`, ties to even. `x` is left as it is."""
    return kernels.rounded(x, dtype, overflow) if dtype in FORMATS else x


def widened(x: np.ndarray) -> np.ndarray:
    """Return the values of a narrow format as a new float32 array."""
    return kernels.widened(x) if x.dtype in HALVES and x.size >= kernels.THREADED_ELEMENTS else x.astype(FLOAT32)


def from_carrier(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a carrier array, whose values `dtype` can hold, in that dtype."""
    is_compiled = x.dtype == FLOAT32 and dtype in HALVES and x.size >= kernels.THREADED_ELEMENTS
    return kernels.from_carrier(x, dtype) if is_compiled else x.astype(dtype, copy=False)


def to_float8(x: np.ndarray, dtype: np.dtype, log2_scale: int | np.ndarray, nan_on_overflow: bool) -> np.ndarray:
    """Multiply by 2**log2_scale and narrow to float8. An infinity gives NaN whatever `nan_on_overflow` says."""
    scaled = np.ldexp(x.astype(np.float64), log2_scale)
    if not nan_on_overflow:
        largest = FORMATS[dtype].largest
        scaled = np.where(np.isfinite(scaled), np.clip(scaled, -largest, largest), scaled)
    return scaled.astype(dtype)
