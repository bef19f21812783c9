"""Ops that make a tensor, or change its shape or identity. Those that end in `_` share the input's storage."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Literal

from ipusim.ops.creation import Full
from ipusim.ops.shape import Detach, Identity, Reshape, Transpose
from popxl import dtypes
from popxl.building import apply, apply_view
from popxl.ops.utils import handle_negative_axis
from popxl.tensor import Tensor
from popxl.tensor.spec import tensor_type


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: Literal["zero", "undef"] = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Make a tensor that is zero each time the op runs. An undefined one is zero too, so that results repeat."""
    if init_type not in ("zero", "undef"):
        raise ValueError(f"Unknown init_type {init_type!r}. Use 'zero' or 'undef'.")
    return apply(Full(tensor_type(shape, dtype, meta_shape), 0), name=name or "init")


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    """Copy `t`, optionally under another name."""
    return apply(Identity(), t=t, name=output_name)


rename = identity


def detach(t: Tensor) -> Tensor:
    """Copy `t`, and stop gradients here."""
    return apply(Detach(), t=t)


def detach_(t: Tensor) -> Tensor:
    """View `t`, and stop gradients here."""
    return apply_view(Detach(), t=t)


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Copy `t` into `shape`, in which one length may be -1 and is then inferred."""
    return apply(_reshaping(t, shape), t=t)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    """Like `reshape`, but a view."""
    return apply_view(_reshaping(t, shape), t=t)


def flatten(t: Tensor) -> Tensor:
    """Copy `t` into a vector."""
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    """View `t` as a vector."""
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """Drop `axes`, which must have length 1. By default, drop all such axes."""
    units = [axis for axis, length in enumerate(t.shape) if length == 1]
    dropped = units if axes is None else [handle_negative_axis(t, axis) for axis in axes]
    if len(set(dropped)) < len(dropped):
        raise ValueError(f"The axes to squeeze, {dropped}, contain duplicates. Name each axis once.")
    if not set(dropped) <= set(units):
        raise ValueError(f"Cannot squeeze the axes {dropped} of the shape {t.shape}: only {units} have length 1.")
    return apply(Reshape(tuple(length for axis, length in enumerate(t.shape) if axis not in dropped)), t=t)


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Copy `t` with its axes permuted, or by default reversed."""
    return apply(_transposing(t, permutation), t=t)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Like `transpose`, but a view."""
    return apply_view(_transposing(t, permutation), t=t)


def _reshaping(t: Tensor, shape: Iterable[int]) -> Reshape:
    lengths = tuple(map(operator.index, shape))
    if any(length == 0 or length < -1 for length in lengths):
        raise ValueError(f"Invalid shape value in reshape: {lengths}. Each length must be positive, or -1.")
    if lengths.count(-1) > 1:
        raise ValueError(f"Reshape shape can contain at most one '-1' value, but it is {lengths}.")
    known = abs(math.prod(lengths))
    if -1 in lengths and t.nelms % known:
        raise ValueError(f"Cannot reshape {t.shape} to {lengths}: {known} does not divide its {t.nelms} elements.")
    return Reshape(tuple(t.nelms // known if length == -1 else length for length in lengths))


def _transposing(t: Tensor, permutation: Iterable[int] | None) -> Transpose:
    order = tuple(map(operator.index, () if permutation is None else permutation)) or tuple(range(t.rank)[::-1])
    if any(axis >= t.rank for axis in order):
        raise ValueError(f"Values in permutation must be less than the tensor's rank {t.rank}, but they are {order}.")
    return Transpose(tuple(handle_negative_axis(t, axis) for axis in order))
