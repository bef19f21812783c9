"""Element types."""

from __future__ import annotations

import builtins
import importlib
import sys
from typing import Any

import numpy as np

from ipusim.types import FLOAT8_143, FLOAT8_152, FLOAT8S, FORMATS

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_NP_TO_POPXL: dict[np.dtype, dtype] = {}
_CORE_TO_POPXL: dict[np.dtype, dtype] = {}
_PYTHON_NAMES = {builtins.bool: "bool", builtins.int: "int64", builtins.float: "float32"}


class dtype:
    """An element type. There is one object for each, such as `popxl.float32`."""

    _name: str
    _numpy: np.dtype
    """On the host. float8 is a structure of one byte there, so that NumPy does no arithmetic on it."""
    _core: np.dtype
    """In the simulator's graphs."""

    def __init__(self) -> None:
        raise TypeError("Cannot construct a popxl.dtype. Use an existing one, such as popxl.float32.")

    @classmethod
    def _define(cls, name: str, host: np.dtype | None = None, core: np.dtype | None = None) -> dtype:
        self = cls.__new__(cls)
        self._name = name
        self._numpy = np.dtype(name) if host is None else host
        self._core = self._numpy if core is None else core
        _BY_NAME[name] = _NP_TO_POPXL[self._numpy] = _CORE_TO_POPXL[self._core] = self
        return self

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """Convert a name, a Python, NumPy or PyTorch type, or an array."""
        if isinstance(type_value, dtype):
            return type_value
        if isinstance(type_value, str):
            return cls.from_name(type_value)
        if isinstance(type_value, type):
            if type_value in _PYTHON_NAMES:
                return _BY_NAME[_PYTHON_NAMES[type_value]]
            kind: Any = np.dtype(type_value)
        else:
            kind = getattr(type_value, "dtype", type_value)
        if type(kind).__module__ == "torch":
            return cls.from_name(str(kind).removeprefix("torch."))
        if isinstance(kind, np.dtype) and (found := _NP_TO_POPXL.get(kind) or _CORE_TO_POPXL.get(kind)):
            return found
        raise ValueError(f"There is no popxl.dtype for {kind!r}. The types are {', '.join(_BY_NAME)}.")

    @classmethod
    def from_name(cls, name: str) -> dtype:
        """Return the type with a name such as "float32". Raises `ValueError` if there is none."""
        if name not in _BY_NAME:
            raise ValueError(f"There is no popxl.dtype named '{name}'. The types are {', '.join(_BY_NAME)}.")
        return _BY_NAME[name]

    def as_numpy(self) -> np.dtype:
        """Return the dtype of this type's arrays on the host. For float8 that is a structure of one byte."""
        return self._numpy

    def as_torch(self) -> Any:
        """Return the matching `torch.dtype`. Raises `TypeError` if PyTorch has none."""
        found = getattr(importlib.import_module("torch"), self._name, None)
        if found is None:
            raise TypeError(f"PyTorch has no type that matches {self!r}.")
        return found

    @property
    def name(self) -> str:
        """The name, such as "float32"."""
        return self._name

    @property
    def is_complex(self) -> builtins.bool:
        """Whether the elements are complex numbers."""
        return self._numpy.kind == "c"

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are real floating-point numbers, float8 and bfloat16 included."""
        return self._numpy.kind == "f" or self._core in FORMATS

    @property
    def is_int(self) -> builtins.bool:
        """Whether the elements are integers, signed or unsigned. Booleans are not."""
        return self._numpy.kind in "iu"

    @property
    def is_signed(self) -> builtins.bool:
        """Whether the elements can be negative."""
        return self._numpy.kind not in "bu"

    @property
    def _is_float8(self) -> builtins.bool:
        return self._core in FLOAT8S

    def __reduce__(self) -> tuple[Any, ...]:
        # Types compare by identity, which must survive the copying of a config that holds one.
        return dtype.from_name, (self._name,)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"


bool = dtype._define("bool")
int8, int16, int32, int64 = (dtype._define(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype._define(f"uint{bits}") for bits in (8, 16, 32, 64))
float8_143 = dtype._define("float8_143", np_dtype_float8_143, FLOAT8_143)
float8_152 = dtype._define("float8_152", np_dtype_float8_152, FLOAT8_152)
float16, float32, float64 = (dtype._define(f"float{bits}") for bits in (16, 32, 64))
bfloat16 = dtype._define("bfloat16")
complex64, complex128 = dtype._define("complex64"), dtype._define("complex128")
half, float, double = float16, float32, float64


def __getattr__(name: str) -> Any:
    if name != "_PT_TO_POPXL":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    torch = sys.modules.get("torch")  # Importing PyTorch takes seconds, so that is left to programs that use it.
    return {getattr(torch, key): value for key, value in _BY_NAME.items() if hasattr(torch, key)}
