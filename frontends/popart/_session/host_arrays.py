"""The caller's arrays: which ones a session can use in place, and for which tensor types."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from ipusim.types import FLOAT8S
from poprep.files import dtypes
from poprep.onnx.tensors import device_dtype

_BYTE = np.dtype(np.uint8)


def as_array(data: Any) -> np.ndarray:
    """View a NumPy array or a torch tensor as an array, without a copy."""
    return dtypes.as_array(data, "a tensor") if hasattr(data, "detach") else np.asarray(data)


def in_place(data: Any, name: str, user: str, kind: str) -> np.ndarray:
    """View `data` as an array, and refuse it unless it is C-contiguous. The other arguments are for the message."""
    array = as_array(data)
    if not array.flags.c_contiguous:
        raise popart_exception(
            f"{user} is unable to use the numpy {kind} array for tensor '{name}' as it is not c-contiguous (a data "
            "conversion here could have a significant impact on performance and hence is not allowed). "
            "Pass np.ascontiguousarray(array)."
        )
    return array


def check_writable(data: Any, name: str) -> None:
    """Refuse a buffer whose owner would never see what is written to it."""
    if isinstance(data, np.generic | list | tuple) or not as_array(data).flags.writeable:
        raise popart_exception(f"The buffer for tensor '{name}' cannot be written to. Pass a writable NumPy array.")


def host_dtype(dtype: np.dtype) -> np.dtype:
    """The host holds float8 as bytes."""
    return _BYTE if dtype in FLOAT8S else dtype


def typed(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Return a view of `array` for a tensor of `dtype`. It has that dtype, or the 64-bit form of it."""
    if dtype in FLOAT8S and (array.dtype == _BYTE or (array.dtype.names and array.itemsize == 1)):
        return array.view(dtype)
    if device_dtype(array.dtype) == dtype:
        return array
    remedy = f"Convert it with astype('{host_dtype(dtype).name}')."
    if array.dtype == np.float64:
        raise popart_exception(f"No numpy type float64 registered, so the array for '{name}' is unusable. {remedy}")
    raise popart_exception(
        f"Type discrepancy for tensor {name}. User provided : {array.dtype} and expected : {dtype.name}. {remedy}"
    )
