"""The dtypes that files hold, and converting between them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ipusim.arrays import array_of
from ipusim.errors import popart_exception
from ipusim.types import FLOAT8S

EXTENDED_FLOATS = (*FLOAT8S, *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)))
"""Floating-point types that NumPy and HDF5 lack. An IPU has only the first two, but other programs' files have all."""

_EXTENDED_BY_NAME = {dtype.name: dtype for dtype in EXTENDED_FLOATS}


def dtype_name(dtype: np.dtype) -> str:
    """Return the name that a file lists, or raise `popart_exception` for a dtype that no file can hold."""
    if dtype in EXTENDED_FLOATS or dtype.kind in "biufc":
        return dtype.name
    if dtype.kind in "SUMm":
        return dtype.str
    raise popart_exception(f"Cannot store an array of dtype {dtype}. Convert it to numbers or text.")


def named_dtype(name: str) -> np.dtype:
    """Undo `dtype_name`."""
    dtype = _EXTENDED_BY_NAME[name] if name in _EXTENDED_BY_NAME else np.dtype(name)
    if dtype_name(dtype) != name:  # Bytes read into an array of objects would be followed as pointers.
        raise ValueError(f"{name!r} is not the name of a dtype")
    return dtype


def structured(dtype: np.dtype) -> np.dtype:
    """Return what stands for `dtype` in NumPy's own files. For an IPU's float8 that is PopXL's dtype on the host."""
    if dtype not in EXTENDED_FLOATS:
        return dtype
    field = dict(zip(FLOAT8S, ("float8_143", "float8_152"))).get(dtype, dtype.name)
    return np.dtype([(field, f"u{dtype.itemsize}")])


_FROM_STRUCTURED = {structured(dtype): dtype for dtype in EXTENDED_FLOATS}


def is_floating(dtype: np.dtype) -> bool:
    """Tell whether `dtype` is a real floating-point type, of any width."""
    return dtype.kind == "f" or dtype in EXTENDED_FLOATS


def is_real(dtype: np.dtype) -> bool:
    """Tell whether `dtype` holds real numbers or booleans, which `cast` converts."""
    return dtype.kind in "biu" or is_floating(dtype)


def as_array(value: Any, label: str) -> np.ndarray:
    """Return a NumPy or torch tensor, or anything else that NumPy takes, as a plain array that a file can hold."""
    if isinstance(value, np.ma.MaskedArray):
        raise popart_exception(f"Cannot store {label}: its mask would be lost. Store its `.data` and its `.mask`.")
    try:
        array = array_of(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise popart_exception(f"Cannot make an array of {label}, of type {type(value).__name__}: {error}") from None
    if array.dtype in _FROM_STRUCTURED:
        return array.view(_FROM_STRUCTURED[array.dtype])
    try:
        return array.astype(named_dtype(dtype_name(array.dtype)), copy=False)
    except popart_exception:
        kind = f"dtype {array.dtype}" if array is value else f"type {type(value).__name__}"
        raise popart_exception(f"Cannot use {label}, of {kind}. Make it an array of numbers or text.") from None


def import_torch() -> Any:
    """Return the module `torch`, or raise `popart_exception` if it is not installed."""
    try:
        import torch
    except ImportError:
        raise popart_exception("PyTorch's files and tensors need PyTorch: pip install 'poprep[torch]'.") from None
    return torch


def as_tensor(array: np.ndarray) -> Any:
    """Return a torch tensor. It shares the array's memory, if that can be written to."""
    torch, array = import_torch(), np.require(array, requirements=["C", "W"])
    if array.dtype in EXTENDED_FLOATS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Return `array` as `dtype`. Floats are rounded to the nearest. Any other change raises `popart_exception`."""
    if array.dtype == dtype:
        return array
    values = array.astype(np.float32) if array.dtype in EXTENDED_FLOATS or array.dtype == np.float16 else array
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
    if is_floating(dtype):
        lost = (np.isfinite(values) & ~np.isfinite(result)) | (np.isinf(values) & np.isnan(result))
        holds = f"numbers up to {float(ml_dtypes.finfo(dtype).max):g}"
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # The first test misses a float just above the range, which the largest integer is rounded to for comparing.
        lost = (result != values) | (values >= high + 1 if values.dtype.kind == "f" else False)
        holds = f"whole numbers from {low} to {high}"
    if lost.any():
        raise popart_exception(
            f"Cannot cast {name!r} from {array.dtype} to {dtype} without overflow or loss: it has {values[lost][0]}, "
            f"but {dtype} holds {holds}. Use a wider type, or clip the values first."
        )
    return result


def rescaled(array: np.ndarray, factor: float, dtype: np.dtype, name: str) -> np.ndarray:
    """Return optimizer state times `factor`, rounded once to `dtype`. An overflow raises `popart_exception`."""
    try:
        return cast(np.asarray(array.astype(np.float64) * factor), dtype, name)
    except popart_exception:
        raise popart_exception(
            f"{name!r} overflows {dtype} under this session's loss or velocity scaling, which multiplies it by "
            f"{factor:g}. Use the scaling that it was saved with, or pass only='weights'."
        ) from None


def is_finite(array: np.ndarray) -> bool:
    """Tell whether `array` is free of NaNs and infinities."""
    if array.dtype == np.float16:  # Many times faster than `isfinite`.
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return not (is_floating(array.dtype) or array.dtype.kind == "c") or bool(np.isfinite(array).all())
