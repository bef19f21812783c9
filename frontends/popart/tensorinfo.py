"""Shapes and element types under PopART's names."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from ipusim.types import TensorType
from poprep.onnx.tensors import host_dtype


class TensorInfo:
    def __init__(self, dtype: str, shape: Sequence[int], /) -> None:
        self._type = TensorType(shape, host_dtype(onnx.TensorProto.DataType.Value(dtype.upper())))

    def shape(self) -> list[int]:
        return list(self._type.shape)
