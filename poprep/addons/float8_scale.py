"""Choosing the power of two by which to scale a tensor before it is cast to float8."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

LARGEST_SCALE = 31
_BINADES = np.exp2(np.arange(-126, 128))
"""The start of each of float32's normal binades."""


def best_scale_for(x: np.ndarray, dtype: np.dtype) -> int:
    """`best_scale` for a cast of `x` to the float8 format `dtype`."""
    target = ml_dtypes.finfo(dtype)
    dropped_bits = np.finfo(np.float16 if x.dtype == np.float16 else np.float32).nmant - target.nmant
    first, last = np.searchsorted(_BINADES, [float(target.smallest_subnormal), float(target.max)], "right") - 1
    return best_scale(x, first - LARGEST_SCALE, last - first + 1, 4.0**-dropped_bits, np.float64)


def best_scale(x: np.ndarray, lowest: int, span: int, relative_error: float, precision: DTypeLike) -> int:
    """The log2 scale with the least squared error, judged from how many elements of `x` lie in each binade.

    At the largest scale the format covers `span` binades from number `lowest`, and within them a value's squared error
    is `relative_error` times its square. Among the scales whose errors are equal in `precision`, the middle one wins.
    """
    starts = _BINADES.astype(precision)
    counts = np.bincount(np.searchsorted(starts, np.abs(x[~np.isnan(x)]), "right"), minlength=len(starts) + 1)
    shares = (counts[1:] / max(x.size, 1)).astype(precision)
    binade, first = np.arange(len(starts)), lowest + np.arange(2 * LARGEST_SCALE)[:, None]
    last = first + span - 1
    error = np.where(binade > last, starts - starts[last], starts)
    weight = np.where((first <= binade) & (binade <= last), relative_error, 1).astype(precision)
    # A running sum, because which scales tie depends on the small terms that it absorbs.
    costs = np.cumsum(shares * error * error * weight, axis=1)[:, -1]
    return LARGEST_SCALE - int(costs.argmin()) - int((costs == costs.min()).sum()) // 2
