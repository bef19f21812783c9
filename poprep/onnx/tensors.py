"""ONNX's tensors and element types as NumPy's."""

from __future__ import annotations

import numpy as np
import onnx

from ipusim.errors import popart_exception

_NARROWED = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}


def host_dtype(element_type: int) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """An IPU has no 64-bit integers."""
    return _NARROWED.get(dtype, dtype)


def narrowed(array: np.ndarray, name: str) -> np.ndarray:
    result = array.astype(device_dtype(array.dtype), copy=False)
    if result is not array and not np.array_equal(result, array):
        raise popart_exception(f"'{name}' holds {array.dtype.name} values that do not fit in 32 bits, as an IPU needs.")
    return result
