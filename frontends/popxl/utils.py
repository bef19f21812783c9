"""Host data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.arrays import array_of
from popxl import dtypes
from popxl.fp8_utils import host_pow2scale_cast_to_fp8

downcast_np_dtypes = {np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("int", "uint", "float")}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Convert a number, a sequence, an array or a PyTorch tensor to a C-ordered array.

    Without a `dtype`, `downcast` narrows 64-bit types to 32 bits. The last two arguments apply to a cast to float8.
    Raise ValueError for a 64-bit integer that does not fit in 32 bits.
    """
    array = array_of(x)
    target = None if dtype is None else dtypes.dtype.as_dtype(dtype)
    if target and target._is_float8 and array.dtype != target.as_numpy():
        return host_pow2scale_cast_to_fp8(array, target, log2_scale or 0, nan_on_overflow is not False)
    native = array.dtype.newbyteorder("=")
    if not target and native not in dtypes._NP_TO_POPXL:
        raise ValueError(f"Expected numbers of a type that PopXL has, but got {type(x).__name__} of {array.dtype}.")
    narrow = downcast_np_dtypes.get(native, native) if downcast else native
    result = array.astype(target.as_numpy() if target else narrow, order="C", copy=copy)
    is_narrowed = native in (np.int64, np.uint64) and result.dtype in (np.int32, np.uint32)
    # A negative number is the usual spelling of a large unsigned one.
    if is_narrowed and (lost := (result != array) & (result.view(np.int32) != array)).any():
        raise ValueError(
            f"{array[lost][0]} does not fit in {result.dtype}, and an IPU has no 64-bit integers. Scale the data down "
            f"or, to let it wrap round, pass array.astype(np.{result.dtype})."
        )
    return result


def core_view(array: np.ndarray) -> np.ndarray:
    """The same memory, with float8 in the simulator's dtype."""
    return array.view(dtypes.dtype.as_dtype(array.dtype)._core, np.ndarray)


def host_view(array: np.ndarray) -> np.ndarray:
    """Undo `core_view`."""
    return array.view(dtypes.dtype.as_dtype(array.dtype).as_numpy())


def table_to_string(rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True) -> str:
    """Lay out rows in aligned columns, with a rule under the first if it is a `header`."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*cells, fillvalue="")]
    lines = [delimiter.join(cell.ljust(width) for cell, width in zip(row, widths)) for row in cells]
    if header and lines:
        lines.insert(1, "-" * len(lines[0]))
    return "\n".join(lines)
