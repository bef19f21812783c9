"""Counting how often each value occurs."""

from __future__ import annotations

from ipusim.ops.gather import ScatterSum
from ipusim.types import FLOAT32, INT32, is_float
from ipusim.value import Value, full


def bincount(x: Value, weights: Value | None, length: int) -> Value:
    """Return the number, or the total weight, of the elements equal to each of 0 to `length - 1`."""
    if weights is None:
        weights = full(x.shape, INT32, 1)
    elif not is_float(weights.dtype):
        weights = weights.astype(FLOAT32)
    return ScatterSum(0, (length,), wraps=False)(x.astype(INT32), weights)
