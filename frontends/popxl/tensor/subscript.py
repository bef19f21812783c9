"""`tensor[key]`."""

from __future__ import annotations

import operator
from numbers import Integral
from typing import Any

import numpy as np

from ipusim.arrays import is_torch_tensor
from ipusim.ops.slicing import Slice
from popxl import dtypes
from popxl.building import apply, as_tensor
from popxl.tensor.base import Tensor, _op


def subscript(t: Tensor, key: Any) -> Tensor:
    """Integers and slices cut `t`, an integer tensor gathers its rows, and a boolean one zeroes it where false."""
    parts = key if isinstance(key, tuple) else (key,)
    if all(isinstance(part, slice | Integral) and not isinstance(part, bool) for part in parts):
        return _cut(t, parts)
    if isinstance(key, Tensor | np.ndarray | list | range) or is_torch_tensor(key):
        index = as_tensor(key)
        if index.dtype.is_int:
            return _op("gather")(t, index)
        if index.dtype == dtypes.bool:
            return _op("where")(index, t, as_tensor(0, t.dtype))
    raise TypeError(
        f"Only integers, slices, and integer or boolean tensors and arrays are valid indices, but got {key!r}."
    )


def _cut(t: Tensor, parts: tuple[Any, ...]) -> Tensor:
    if len(parts) > t.rank:
        raise ValueError(f"Got {len(parts)} indices for {t!r}, which has {t.rank} axes.")
    spans, shape = [], []
    for axis, length in enumerate(t.shape):
        part = parts[axis] if axis < len(parts) else slice(None)
        if isinstance(part, slice):
            spans.append(part.indices(length))
            shape.append(len(range(*spans[-1])))
        elif -length <= part < length:
            start = operator.index(part) % length
            spans.append((start, start + 1, 1))
        else:
            raise IndexError(f"Index {part} is out of range for axis {axis} of {t!r}.")
    return apply(lambda x: Slice(tuple(spans))(x).reshape(shape), t=t, name="slice_out")
