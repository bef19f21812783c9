"""Everything that this package takes from PyTorch's private modules, so that a new release is met in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
]

_CPU = torch.device("cpu")


class DispatchMode(TorchDispatchMode):
    """PyTorch would otherwise import its compiler, which takes seconds, to keep it out of the mode."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def fake_tensor(
    mode: FakeTensorMode, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """Return a tensor that has a shape and a type, but no data."""
    if strides is None:
        return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), _CPU)
    return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), _CPU)


def without_overrides() -> Any:
    """A context in which no mode or subclass sees calls of torch's functions."""
    return torch._C.DisableTorchFunction()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Run torch's functions as if no model were being recorded."""
    with without_overrides(), _disable_current_modes():
        yield


def in_autograd_function() -> bool:
    """Tell whether the `forward` of an `autograd.Function` is running, which turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@cache
def is_composite(op: Any) -> bool:
    """Tell whether PyTorch itself defines the op through other ops, which `op.decompose` then calls."""
    return op._can_decompose()


def decomposition(op: Any) -> Callable[..., Any] | None:
    """Return a function that computes an ATen op, or one of the primitives beneath those, from other ops."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


@cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each argument that the op writes to."""
    return tuple((i, x.name) for i, x in enumerate(op._schema.arguments) if x.alias_info and x.alias_info.is_write)


@cache
def returns_view(op: Any) -> bool:
    """Tell whether the op's results share the memory of its first argument."""
    return op.is_view or op.overloadpacket.__name__ in ("unsafe_split", "unsafe_split_with_sizes")
