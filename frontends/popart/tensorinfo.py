"""Shapes and element types under PopART's names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.types import TensorType
from popart.enums import DataType
from poprep.onnx.tensors import element_type, host_dtype

_ONNX_NAMES = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}
_ELEMENT_TYPES = {kind: onnx.TensorProto.DataType.Value(_ONNX_NAMES.get(kind.name, kind.name)) for kind in DataType}
_DATA_TYPES = {number: kind for kind, number in _ELEMENT_TYPES.items()}
_NUMPY_NAMES = {DataType.FLOAT: "float32", DataType.DOUBLE: "float64"}
_BY_NAME = {**DataType.__members__, **{name.upper(): kind for kind, name in _NUMPY_NAMES.items()}}


def data_type(dtype: Any) -> DataType:
    """Return the DataType for a DataType, a NumPy type, or the name of either in any case."""
    if isinstance(dtype, DataType):
        return dtype
    found = _BY_NAME.get(dtype.upper()) if isinstance(dtype, str) else _DATA_TYPES.get(element_type(np.dtype(dtype)))
    if found is None:
        raise popart_exception(f"Invalid data type {dtype!r}. Use one of {', '.join(DataType.__members__)}.")
    return found


def onnx_type(dtype: Any) -> int:
    """Return ONNX's number for anything that `data_type` takes."""
    return _ELEMENT_TYPES[data_type(dtype)]


def lower_case_name(element: int) -> str:
    """NumPy's name for an ONNX element type."""
    kind = _DATA_TYPES[element]
    return _NUMPY_NAMES.get(kind, kind.name.lower())


class TensorInfo:
    """An element type and a shape: `TensorInfo("FLOAT", [2, 3])` or `TensorInfo(array)`."""

    def __init__(self, dtype: Any, shape: Sequence[int] | None = None, /) -> None:
        if shape is None:
            if isinstance(dtype, str | DataType | type | np.dtype):
                raise TypeError(f"TensorInfo({dtype!r}) needs a shape too. That of a scalar is [].")
            array = np.asarray(dtype)
            dtype, shape = array.dtype, array.shape
        self._shape: list[int] = []
        self._meta_shape: list[int] = []
        self.set(dtype, shape)

    @classmethod
    def _of(cls, type: TensorType) -> TensorInfo:
        info = cls(type.dtype, type.shape)
        info._meta_shape = list(type.meta_shape)
        return info

    @property
    def _type(self) -> TensorType:
        return TensorType(self._shape, host_dtype(onnx_type(self._data_type)), self._meta_shape)

    def set(self, dataType: Any, shape: Sequence[int] | None = None, metaShape: Sequence[int] | None = None) -> None:
        """Replace the element type, and the shape and meta shape if they are given."""
        self._data_type = data_type(dataType)
        if shape is not None:
            self._shape = [int(length) for length in shape]
        if metaShape is not None:
            self._meta_shape = [int(length) for length in metaShape]

    def dataType(self) -> DataType:
        """Return the element type as a DataType."""
        return self._data_type

    def data_type(self) -> str:
        """Return PopART's name for the element type, such as "FLOAT"."""
        return self._data_type.name

    def data_type_lcase(self) -> str:
        """Return NumPy's name for the element type, such as "float32"."""
        return lower_case_name(onnx_type(self._data_type))

    def shape(self) -> list[int]:
        """Return the length of each axis."""
        return list(self._shape)

    def metaShape(self) -> list[int]:
        """Return the whole tensor's shape if this is a shard, and otherwise []."""
        return list(self._meta_shape)

    def rank(self) -> int:
        """Return the number of axes."""
        return len(self._shape)

    def dim(self, i: int) -> int:
        """Return the length of axis `i`, which must not be negative."""
        if not 0 <= i < self.rank():
            raise popart_exception(f"Invalid input dimension {i}, tensor of rank {self.rank()}.")
        return self._shape[i]

    def nelms(self) -> int:
        """Return the number of elements."""
        return math.prod(self._shape)

    def nbytes(self) -> int:
        """Return the size of the elements in bytes."""
        return self._type.nbytes

    def strides(self, shape: Sequence[int]) -> list[int]:
        """The steps in bytes of a row-major array of this element type and of `shape`, or of its own if that is []."""
        shape = list(shape) or self._shape
        return [self._type.dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


def getTensorInfo(array: np.ndarray, /) -> TensorInfo:
    """Return an array's element type and shape."""
    return TensorInfo(array)
