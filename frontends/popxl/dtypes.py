"""Element types."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np


class dtype:
    _by_numpy: ClassVar[dict[np.dtype, dtype]] = {}

    def __init__(self, name: str) -> None:
        self.name = name
        self._numpy = np.dtype(name)
        self._by_numpy[self._numpy] = self

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        return type_value if isinstance(type_value, dtype) else cls._by_numpy[np.dtype(type_value)]

    def as_numpy(self) -> np.dtype:
        return self._numpy

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"


bool, int32, uint32, float16, float32 = map(dtype, ("bool", "int32", "uint32", "float16", "float32"))
