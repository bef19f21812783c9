"""Ops that read or write a tensor at the indices that another holds."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from ipusim.ops import indexing
from ipusim.ops.gather import Gather
from ipusim.ops.ranges import CheckRange, in_range
from ipusim.ops.shape import Identity
from ipusim.ops.sorting import TopK
from ipusim.value import Value
from popxl.building import apply
from popxl.ops.utils import handle_negative_axis
from popxl.tensor import Tensor

_REDUCTIONS = {"sum": "add", "min": "min", "max": "max", "mul": "mul", "none": "none"}


def gather(
    t: Tensor, indices: Tensor, axis: int = 0, available_memory_proportion: float | None = None, zero_OOR: bool = False
) -> Tensor:
    """Select entries along `axis`, as `np.take` does.

    A negative index counts from the end, and one out of range stops the run. With `zero_OOR` both give zeros.
    """
    return groupedgather(t, indices, axis, 1, available_memory_proportion, zero_OOR)


def tied_gather(
    t: Tensor, indices: Tensor, axis: int = 0, available_memory_proportion: float | None = None, zero_OOR: bool = False
) -> Tensor:
    """The values of `gather`. On an IPU, `t` is laid out for a matmul that shares it."""
    return gather(t, indices, axis, available_memory_proportion, zero_OOR)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Several gathers at once: axis 0 of `t` and of `indices` counts the groups, and `axis` includes it."""
    op = Gather(handle_negative_axis(t, axis), batch_dims=indexing.group_axes(t._core, group_size), wraps=not zero_OOR)

    def rule(x: Value, at: Value) -> Value:
        remedy = "Correct the indices, or pass zero_OOR=True to read zeros there."
        return op(x, at if zero_OOR else in_range(at, x.shape[op.axis], wraps=True, remedy=remedy))

    result = apply(rule, t=t, indices=indices)
    _allow_zeros_if_asked(t, indices)
    return _hinted(result, available_memory_proportion)


def scatter(
    t: Tensor, indices: Tensor, values: Tensor, axis: int = 0, available_memory_proportion: float | None = None
) -> Tensor:
    """Copy `t`, and write each of `values` at its index along `axis`, as `np.put_along_axis` does."""
    axis = handle_negative_axis(t, axis)

    def rule(x: Value, at: Value, updates: Value) -> Value:
        return indexing.scatter_elements(x, in_range(at, x.shape[axis], wraps=True), updates, axis)

    return _hinted(apply(rule, t=t, indices=indices, values=values), available_memory_proportion)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: Literal["sum", "min", "max", "mul", "none"],
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Combine the elements of `data` that have the same index along `axis`, starting from `initial_values`.

    Without those the result has `axis_size` entries along `axis`, by default as many as `data`.
    """
    return grouped_scatter_reduce(
        data,
        indices,
        reduction,
        initial_values,
        axis,
        axis_size,
        1,
        enable_index_broadcast,
        available_memory_proportion,
    )


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: Literal["sum", "min", "max", "mul", "none"],
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Several `scatter_reduce`s at once: axis 0 of the tensors counts the groups, and `axis` includes it."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"Unknown reduction {reduction!r}. Use one of {', '.join(_REDUCTIONS)}.")
    axis = handle_negative_axis(data, axis)
    size = data.shape[axis] if axis_size is None else axis_size

    def rule(x: Value, at: Value, initial: Value | None = None) -> Value:
        how, grouped = _REDUCTIONS[reduction], bool(indexing.group_axes(x, group_size))
        return indexing.scatter_reduce(
            x, at, initial, axis=axis, size=size, reduction=how, broadcast=enable_index_broadcast, grouped=grouped
        )

    optional: dict[str, Any] = {} if initial_values is None else {"initial_values": initial_values}
    return _hinted(apply(rule, data=data, indices=indices, **optional), available_memory_proportion)


def onehot(t: Tensor, num_classes: Tensor | int, values: Tensor, axis: int) -> Tensor:
    """Add an `axis` of `num_classes` entries, which hold `values[1]` at each index in `t` and `values[0]` elsewhere."""
    depth = num_classes._core.data if isinstance(num_classes, Tensor) else np.asarray(num_classes)
    if depth is None or depth.size != 1:
        raise ValueError(f"num_classes sets a shape, so it must be a constant with one element, not {num_classes!r}.")
    if not -t.rank - 1 <= axis <= t.rank:
        raise ValueError(f"Axis {axis} is out of range for the result: use one from {-t.rank - 1} to {t.rank}.")
    return apply(indexing.OneHot(int(depth.item()), axis % (t.rank + 1), wraps=False), t=t, values=values)


def topk(
    t: Tensor, k: int, axis: int, largest: bool, sorted: bool, available_memory_proportion: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return the `k` largest or smallest values along `axis`, and their indices. They always come sorted."""
    values, indices = apply(TopK(int(k), handle_negative_axis(t, axis), bool(largest)).apply, t=t)
    return _hinted(values, available_memory_proportion), indices


def _allow_zeros_if_asked(t: Tensor, indices: Tensor) -> None:
    """If one gather of `t` at `indices` has `zero_OOR`, the program expects them to be out of range in all of them."""
    gathers = [node for node in t._core.consumers if isinstance(node.op, Gather)]
    if any(node.inputs[1] is indices._core for node in gathers):
        for check in (node.inputs[1].producer for node in gathers):
            if check and isinstance(check.op, CheckRange) and check.inputs[0] is indices._core:
                check.op = Identity()


def _hinted(result: Tensor, available_memory_proportion: float | None) -> Tensor:
    if available_memory_proportion is not None and (node := result._core.producer):
        node.notes["available_memory_proportion"] = available_memory_proportion
    return result
