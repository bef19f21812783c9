"""Where an array's memory comes from, PyTorch's tensors included."""

from __future__ import annotations

import math
import mmap
import sys
from typing import Any

import ml_dtypes
import numpy as np

from ipusim.types import Shape

_MAPPED_BYTES = 1 << 20


def owner_of(array: np.ndarray) -> np.ndarray:
    """Return the array whose memory `array` views, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_torch_tensor(x: Any) -> bool:
    """Tell whether `x` is a `torch.Tensor`, without importing PyTorch: a program that has one has done so itself."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def array_of(x: Any) -> np.ndarray:
    """Like `np.asarray`, but also for PyTorch tensors that need a gradient or have a type that NumPy lacks."""
    if not is_torch_tensor(x):
        return np.asarray(x)
    if extended := getattr(ml_dtypes, str(x.dtype).removeprefix("torch."), None):
        bits = getattr(sys.modules["torch"], f"int{8 * x.element_size()}")
        return x.detach().view(bits).numpy(force=True).view(extended)
    return x.numpy(force=True)


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Large ones take no memory until they are written. `np.zeros` would clear pages of the heap that kernels keep."""
    if (size := math.prod(shape) * dtype.itemsize) < _MAPPED_BYTES:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
