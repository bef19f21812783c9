"""The static type of a tensor on one replica."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ipusim.errors import popart_exception

Shape = tuple[int, ...]

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
UINT32 = np.dtype(np.uint32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT8_143 = np.dtype(ml_dtypes.float8_e4m3fnuz)
FLOAT8_152 = np.dtype(ml_dtypes.float8_e5m2fnuz)
FLOAT8S = (FLOAT8_143, FLOAT8_152)


class Format(NamedTuple):
    """A floating-point format that is narrower than float32. Kernels compute in float32, and round to it."""

    mantissa_bits: int
    smallest_normal: float
    largest: float
    on_ipu: bool
    """An IPU's arithmetic never overflows to an infinity: it clips, or gives NaN."""
    storage_only: bool
    """Only casts and scaled products take it. It has no infinity and no negative zero."""

    @staticmethod
    def of(dtype: np.dtype, *, on_ipu: bool, storage_only: bool) -> Format:
        info = ml_dtypes.finfo(dtype)
        return Format(info.nmant, float(info.smallest_normal), float(info.max), on_ipu, storage_only)


FORMATS = {
    FLOAT16: Format.of(FLOAT16, on_ipu=True, storage_only=False),
    BFLOAT16: Format.of(BFLOAT16, on_ipu=False, storage_only=False),
    FLOAT8_143: Format.of(FLOAT8_143, on_ipu=True, storage_only=True),
    FLOAT8_152: Format.of(FLOAT8_152, on_ipu=True, storage_only=True),
}
HALVES = tuple(dtype for dtype, format in FORMATS.items() if not format.storage_only)
"""The 16-bit types. Whatever takes one of them takes the other."""


@dataclass(frozen=True, init=False)
class TensorType:
    """The shape and the dtype of a tensor on one replica.

    `meta_shape` is the shape of the whole tensor if this one is a shard of it, and otherwise empty.
    """

    shape: Shape
    dtype: np.dtype
    meta_shape: Shape

    def __init__(self, shape: Iterable[int], dtype: DTypeLike, meta_shape: Iterable[int] = ()) -> None:
        shape = tuple(map(int, shape))
        vars(self).update(shape=shape, dtype=np.dtype(dtype), meta_shape=tuple(map(int, meta_shape)))
        if shape and min(shape) < 0:
            raise popart_exception(f"The shape {list(self.shape)} has a negative length.")

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that one replica needs to hold the tensor."""
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        """Return a type with this dtype and another shape. It has no `meta_shape`."""
        return TensorType(shape, self.dtype)

    def with_dtype(self, dtype: DTypeLike) -> TensorType:
        """Return a type with this shape and `meta_shape`, and another dtype."""
        return TensorType(self.shape, dtype, self.meta_shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def is_float(dtype: np.dtype) -> bool:
    """Tell whether arithmetic and gradients are defined on `dtype`. float8 is a storage format, so it is not."""
    return (dtype.kind == "f" and dtype not in FORMATS) or dtype in HALVES  # NumPy's kind for bfloat16 is "V".


def check(condition: object, message: str) -> None:
    """Refuse an op's inputs. The graph adds the op, its input types and the user's source line to `message`."""
    if not condition:
        raise popart_exception(message)


def check_axis(axis: int, x: TensorType) -> None:
    check(0 <= axis < x.rank, f"Axis {axis} is out of range for a tensor of rank {x.rank}.")


def check_float(x: TensorType) -> None:
    if not is_float(x.dtype):
        raise popart_exception(f"Expected a floating-point tensor, but got {x.dtype.name}. Cast it first.")


def check_same_dtype(*types: TensorType) -> None:
    if len(dtypes := dict.fromkeys(t.dtype for t in types)) != 1:
        names = " and ".join(dtype.name for dtype in dtypes)
        raise popart_exception(f"Incompatible types {names}. Cast the inputs to one type.")


@lru_cache(maxsize=4096)
def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise popart_exception(
            f"np broadcasting failed on {listed}: aligned from the right, lengths must be equal or 1."
        ) from None


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels see a tensor of `dtype`."""
    return FLOAT32 if dtype in FORMATS else dtype
