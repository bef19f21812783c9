"""Where an array's memory comes from."""

from __future__ import annotations

import math
import mmap

import numpy as np

from ipusim.types import Shape

_MAPPED_BYTES = 1 << 20


def owner_of(array: np.ndarray) -> np.ndarray:
    """Return the array whose memory `array` views, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Large ones take no memory until they are written. `np.zeros` would clear pages of the heap that kernels keep."""
    if (size := math.prod(shape) * dtype.itemsize) < _MAPPED_BYTES:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
