"""Ops that only move elements. A write through a view undoes its converter's ops, so those must have a `write_back`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ipusim.ops.padding import pad
from ipusim.ops.shape import Transpose, broadcast_to, tile
from ipusim.ops.slicing import Concat, Split, sliced
from ipusim.value import Value, full
from poptorch._aten.registry import Call, axis_of, converts


@converts("alias detach squeeze unsqueeze view.default _reshape_alias")
def _reshape(c: Call, x: Value, *args: Any) -> Value:
    return x


@converts("permute")
def _permute(c: Call, x: Value, dims: Sequence[int]) -> Value:
    order = tuple(axis_of(x, dim) for dim in dims)
    return x if order == tuple(range(x.rank)) else Transpose(order)(x)


@converts("t transpose.int")
def _transpose(c: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return _permute(c, x, [swapped.get(axis, axis) for axis in range(x.rank)])


@converts("expand")
def _expand(c: Call, x: Value, size: Sequence[int], implicit: bool = False) -> Value:
    return broadcast_to(x.reshape((1,) * (len(c.shape) - x.rank) + x.shape), c.shape)


@converts("slice")
def _slice(c: Call, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return x if c.shape == x.shape else sliced(x, {axis_of(x, dim): slice(start, end, step)})


@converts("select.int")
def _select(c: Call, x: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return sliced(x, {axis_of(x, dim): slice(index, index + 1)})


@converts("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(c: Call, x: Value, sizes: Any, dim: int = 0) -> Sequence[Value]:
    return Split(axis_of(x, dim), tuple(shape[dim] for shape in c.shapes)).apply(x)


@converts("unbind.int")
def _unbind(c: Call, x: Value, dim: int = 0) -> Sequence[Value]:
    return Split(axis_of(x, dim), (1,) * x.shape[dim]).apply(x)


@converts("cat")
def _concatenate(c: Call, xs: Sequence[Value], dim: int = 0) -> Value | None:
    parts = [c.cast(x) for x in xs if x.type.size]
    return Concat(dim % len(c.shape))(*parts) if len(parts) > 1 else next(iter(parts), None)


@converts("stack")
def _stack(c: Call, xs: Sequence[Value], dim: int = 0) -> Value | None:
    axis = dim % len(c.shape)
    return _concatenate(c, [x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in xs], axis)


@converts("repeat")
def _repeat(c: Call, x: Value, repeats: Sequence[int]) -> Value:
    return tile(x.reshape((1,) * (len(repeats) - x.rank) + x.shape), tuple(repeats))


@converts("flip")
def _flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    return sliced(x, {axis_of(x, dim): slice(None, None, -1) for dim in dims}) if x.rank else x


@converts("constant_pad_nd")
def _pad(c: Call, x: Value, widths: Sequence[int], value: float = 0) -> Value:
    if not x.type.size:
        return full(c.shape, c.dtype, value)
    return pad(x, _per_axis(x, widths), "constant", value)


@converts("reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d")
def _pad_from_inside(c: Call, x: Value, widths: Sequence[int]) -> Value:
    pairs = _per_axis(x, widths)
    grown = pad(x, [(max(a, 0), max(b, 0)) for a, b in pairs], "reflect" if "reflection" in c.name else "edge")
    return pad(grown, [(min(a, 0), min(b, 0)) for a, b in pairs]) if min(widths) < 0 else grown


def _per_axis(x: Value, widths: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(widths[::2], widths[1::2]))[::-1]
    return [(0, 0)] * (x.rank - len(pairs)) + pairs
