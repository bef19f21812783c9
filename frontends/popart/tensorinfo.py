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
    """From a DataType, its name or NumPy's in either case, or a NumPy type."""
    if isinstance(dtype, DataType):
        return dtype
    found = _BY_NAME.get(dtype.upper()) if isinstance(dtype, str) else _DATA_TYPES.get(element_type(np.dtype(dtype)))
    if found is None:
        raise popart_exception(f"Invalid data type {dtype!r}. Use one of {', '.join(DataType.__members__)}.")
    return found


def onnx_type(dtype: Any) -> int:
    return _ELEMENT_TYPES[data_type(dtype)]


def lower_case_name(element: int) -> str:
    """NumPy's name for an ONNX element type."""
    kind = _DATA_TYPES[element]
    return _NUMPY_NAMES.get(kind, kind.name.lower())


class TensorInfo:
    """`TensorInfo(dtype, shape)` or `TensorInfo(array)`."""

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
        self._data_type = data_type(dataType)
        if shape is not None:
            self._shape = [int(length) for length in shape]
        if metaShape is not None:
            self._meta_shape = [int(length) for length in metaShape]

    def dataType(self) -> DataType:
        return self._data_type

    def data_type(self) -> str:
        return self._data_type.name

    def data_type_lcase(self) -> str:
        return lower_case_name(onnx_type(self._data_type))

    def shape(self) -> list[int]:
        return list(self._shape)

    def metaShape(self) -> list[int]:
        return list(self._meta_shape)

    def rank(self) -> int:
        return len(self._shape)

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"Invalid input dimension {i}, tensor of rank {self.rank()}.")
        return self._shape[i]

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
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
    return TensorInfo(array)
