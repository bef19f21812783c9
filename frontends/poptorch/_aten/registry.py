"""The table of converters, and what a converter is told of its call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from ipusim.types import INT32, Shape, is_float
from ipusim.value import Value, full
from poptorch._tensors import device_dtype

if TYPE_CHECKING:
    from poptorch._recording.recorder import Recorder

Converter = Callable[..., Any]
"""Takes the Call and the op's arguments, with Values for tensors, and returns a Value for each result.

A result is cast to PyTorch's type for it, and reshaped or broadcast to PyTorch's shape. Results at the end that only
PyTorch's backward pass would read may be left out.
"""
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


class Unsupported(Exception):
    """The op cannot be recorded. The text, if any, says which of its arguments are the cause."""


class Call:
    """One use of an ATen op, with torch's own arguments and the results' shapes and types."""

    def __init__(self, recorder: Recorder, op: Any, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        self.recorder = recorder
        self.name: str = op.overloadpacket.__name__
        self.args = args
        self.shapes: list[Shape] = [tuple(y.shape) for y in outputs]
        self._dtypes = [y.dtype for y in outputs]

    @property
    def shape(self) -> Shape:
        """That of the first result."""
        return self.shapes[0]

    @property
    def dtype(self) -> np.dtype:
        """That of the first result, on the device."""
        return device_dtype(self._dtypes[0])

    @property
    def needs_gradient(self) -> bool:
        """Whether a gradient may reach the first result."""
        return self.recorder.training and is_float(self.dtype)

    @property
    def operands_dtype(self) -> np.dtype:
        """The type in which PyTorch compares the first two arguments, on the device."""
        like = [torch.empty((1,) * x.dim(), dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in self.args[:2]]
        return device_dtype(torch.result_type(*like))

    def cast(self, x: Any) -> Value:
        """Return a value or a number in the first result's type."""
        return as_value(x, self.dtype)


def converts(names: str) -> Callable[[C], C]:
    """Register a converter for the ops that `names` lists, each as `op` for all its overloads, or as `op.overload`."""

    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


@cache
def converter_for(op: Any) -> Converter | None:
    """Return the op's converter. An overload with an `out` argument has none: it goes through the plain one."""
    if op.namespace != "aten" or any(argument.is_out for argument in op._schema.arguments):
        return None
    return CONVERTERS.get(op.__name__) or CONVERTERS.get(op.overloadpacket.__name__)


def as_value(x: Any, dtype: np.dtype) -> Value:
    """Return a value or a number in `dtype`. The limits of int64, which mean "no limit", become those of int32."""
    if isinstance(x, Value):
        return x.astype(dtype)
    if dtype == INT32 and not -(2**31) <= x < 2**31:
        if abs(x) < 2**63 - 1:
            raise Unsupported(f"with the number {x}, which needs more than 32 bits,")
        x = 2**31 - 1 if x > 0 else -(2**31)
    return full((), dtype, np.array(x).astype(dtype).item() if dtype.kind in "biu" else x)


def axis_of(x: Value, dim: int) -> int:
    """Return a dimension as a non-negative axis. PyTorch lets a scalar have the dimensions 0 and -1."""
    return dim % max(x.rank, 1)


def axes_of(x: Value, dims: int | Iterable[int] | None) -> Shape:
    """Return the axes of a reduction. As in PyTorch, naming none means all."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(x.rank))
    return tuple(sorted(dim % x.rank for dim in listed)) if x.rank else ()


def with_axis(x: Value) -> Value:
    """Return a scalar as a vector of one element, and any other value as it is."""
    return x.reshape(x.shape or (1,))
