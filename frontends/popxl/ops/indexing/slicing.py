"""Ops that cut and join tensors. Those that end in `_` share the input's storage."""

from __future__ import annotations

import builtins
import operator
import warnings
from collections.abc import Iterable, Sequence

from ipusim.ops.dynamic import DynamicSlice, DynamicUpdate, as_window
from ipusim.ops.slicing import Concat, Slice, Split, spans_of, subsample_slices
from ipusim.site import user_source
from ipusim.types import INT32, Shape
from ipusim.value import Value
from popxl.building import Rule, apply, apply_in_place, apply_view
from popxl.errors import OpTypeError
from popxl.ops.utils import handle_negative_axis
from popxl.tensor import Tensor

Bounds = int | Sequence[int | None] | None
"""One value, or one for each sliced axis."""


def slice(t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None) -> Tensor:
    """Copy `t[start:stop:step]` along `axis`, by default the leading axes. With no bounds at all, return `t`."""
    op = _slicing(t, start, stop, step, axis)
    return apply(op, t=t) if op else t


def slice_(t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None) -> Tensor:
    """Like `slice`, but a view."""
    op = _slicing(t, start, stop, step, axis)
    return apply_view(op, t=t) if op else t


def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    """Keep every `stride`-th entry along each of the leading axes. One integer is the stride of the first."""
    return apply(Slice(spans_of(t.shape, subsample_slices(_integers(strides), t.rank))), t=t)


def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Cut `t` into a number of equal parts, or into parts of the given lengths."""
    axis = handle_negative_axis(t, axis)
    if not isinstance(splits, Iterable):
        if splits <= 0 or t.shape[axis] % splits:
            raise ValueError(
                f"Split {splits} does not equally divide axis {axis}, of length {t.shape[axis]}. Give the lengths."
            )
        splits = [t.shape[axis] // splits] * splits
    return list(apply(Split(axis, _integers(splits)).apply, t=t))


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    ts = list(ts)
    return apply(_joining(ts, axis), *ts)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Like `concat`, but a view of all the tensors."""
    ts = list(ts)
    return apply_view(_joining(ts, axis), *ts)


def dynamic_slice(t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool) -> Tensor:
    """Copy the slice that has `sizes` along `axes` and starts at `index`.

    Gradients of overlapping slices add up, whatever `no_overlap` says.
    """
    op = DynamicSlice(_axes(t, axes), _integers(sizes))
    return apply(lambda x, at: op(x, _starts(at, op.axes)), t=t, index=index)


def dynamic_update(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """Copy `t` with that slice replaced. `no_overlap` promises that no gradient is wanted for what is replaced."""
    return apply(_updating(_axes(t, axes), _integers(sizes), no_overlap), t=t, index=index, t_update=t_update)


def dynamic_update_(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """Like `dynamic_update`, but in place."""
    return apply_in_place(_updating(_axes(t, axes), _integers(sizes), no_overlap), t=t, index=index, t_update=t_update)


def _slicing(t: Tensor, start: Bounds, stop: Bounds, step: Bounds, axis: Bounds) -> Slice | None:
    if start is None and stop is None and step is None:
        return None
    given = {"start": start, "stop": stop, "step": step, "axis": axis}
    lists = {name: list(x) if isinstance(x, Iterable) else [x] for name, x in given.items() if x is not None}
    count, *others = set(map(len, lists.values()))
    if others:
        raise ValueError(f"All inputs to slice must have the same length, but they are {lists}.")
    axes = _axes(t, (i if x is None else x for i, x in enumerate(lists.get("axis", [None] * count))))
    bounds = (lists.get(name, [None] * count) for name in ("start", "stop", "step"))
    return Slice(spans_of(t.shape, dict(zip(axes, map(builtins.slice, *bounds)))))


def _joining(ts: Sequence[Tensor], axis: int) -> Concat:
    if not ts:
        raise ValueError("concat needs at least one tensor, but got none.")
    if len({t.dtype for t in ts if isinstance(t, Tensor)}) > 1:
        raise OpTypeError(f"All inputs to a concat operation must have the same type: got {ts}. Cast them to one.")
    return Concat(handle_negative_axis(ts[0], axis))


def _updating(axes: Shape, sizes: Shape, no_overlap: bool) -> Rule:
    op = DynamicUpdate(axes, bool(no_overlap))
    return lambda x, at, update: op(x, _starts(at, axes), as_window(update, x, axes, sizes))


def _starts(index: Value, axes: Shape) -> Value:
    """Return an integer start for each axis. Llama's KV cache passes one for each sequence, so extras are allowed."""
    if index.type.size > len(axes):
        warnings.warn(
            f"The index at {user_source()} has {index.type.size} elements, but a slice has one start for each of the "
            f"axes {list(axes)}. Only the first {len(axes)} are used.",
            stacklevel=2,
        )
        index = Slice(((0, len(axes), 1),))(index.reshape((index.type.size,)))
    return index if index.dtype.kind in "iu" else index.astype(INT32)


def _axes(t: Tensor, axes: Iterable[int]) -> Shape:
    result = tuple(handle_negative_axis(t, axis) for axis in _integers(axes))
    if len(set(result)) < len(result):
        raise ValueError(f"The axes {list(result)} contain duplicates. Name each axis once.")
    return result


def _integers(numbers: int | Iterable[int]) -> Shape:
    return tuple(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
