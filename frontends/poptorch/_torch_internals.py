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
    in_kernel_invocation_manager,
)
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

__all__ = [
    "CheckpointFunction",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "UnsupportedOperatorException",
]

FunctionBase: Any = _SingleLevelFunction
"""The class whose `apply` runs an `autograd.Function`."""
CHECKPOINT_GENERATOR = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
DETECT_CAUSAL_MASK = torch.nn.modules.transformer, "_detect_is_causal_mask"

_CPU = torch.device("cpu")


class DispatchMode(TorchDispatchMode):
    """PyTorch would otherwise import its compiler, which takes seconds, to keep it out of the mode."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Computed(torch.autograd.Function):
    """`Computed.apply(make, *inputs)` returns `make()`, whose tensors require a gradient if an input does."""

    @staticmethod
    def forward(context: Any, make: Callable[[], tuple[torch.Tensor, ...]], *inputs: Any) -> Any:
        return make()


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class or a module for the block. If something else sets it meanwhile, that stays."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, own[name]) if own else delattr(owner, name)


def fake_tensor(
    mode: FakeTensorMode, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """Return a tensor that has a shape and a type, but no data."""
    if strides is None:
        return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), _CPU)
    return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), _CPU)


def fake_view(base: FakeTensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """Return a fake tensor in the memory of `base`, without asking its mode."""
    with in_kernel_invocation_manager(base.fake_mode):
        view = torch.as_strided(base, shape, strides, offset)
    return FakeTensor(base.fake_mode, view, _CPU)


def without_overrides() -> Any:
    """A context in which no mode or subclass sees calls of torch's functions."""
    return torch._C.DisableTorchFunction()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Run torch's functions as if no model were being recorded."""
    with without_overrides(), _disable_current_modes():
        yield


def has_aliases(tensor: torch.Tensor) -> bool:
    """Tell whether another tensor, or an array made from one, shares the tensor's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def hooks_added_by(register: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Given `register_hook` or `register_prehook` of an autograd node, return the hooks that it has been given."""
    with register(print) as handle:
        return [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]


def transform_besides_vmap() -> bool:
    """Tell whether the innermost running transform of `torch.func` is another than `vmap`."""
    innermost = torch._C._functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() != torch._C._functorch.TransformType.Vmap


def is_transformed(tensor: torch.Tensor) -> bool:
    """Tell whether a transform of `torch.func` has wrapped the tensor. Its ops then run on what is inside."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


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
