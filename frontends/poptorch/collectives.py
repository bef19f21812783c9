"""Collectives for use inside `forward`, over all replicas or within groups of them. They are poprep's own.

A training step minimises the mean of all replicas' losses. Each gradient here is the one that this mean has, so every
weight, grouped or not, gets what PyTorch would give it on the whole batch.

Outside an executor there is one replica. The functions also take the symbolic values of a `poprep.CustomOp`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ipusim.emitter import current_emitter
from ipusim.ops.shape import move_axis
from ipusim.types import is_float
from ipusim.value import Value
from poprep_collectives import Grouping, Operator
from poprep_collectives.errors import GroupingError
from poptorch._options.store import count, require
from poptorch._recording import collective_ops as ops
from poptorch._recording.recorder import active
from poptorch.poptorch_core import Error

__all__ = [
    "Group",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "copy_to_group",
    "group_size",
    "reduce_from_group",
    "reduce_scatter",
    "replica_index",
]

T = TypeVar("T", torch.Tensor, Value)

_OPERATORS = {"sum": Operator.ADD, "mean": Operator.MEAN, "max": Operator.MAX, "min": Operator.MIN}


@dataclass(frozen=True)
class Group:
    """Groups of `size` replicas that lie `stride` apart. By default they are as large as the stride allows.

    Of 8 replicas, `Group(2)` joins 0 with 1, `Group(stride=2)` joins 0, 2, 4 and 6, and `Group()` joins all.
    """

    size: int | None = None
    stride: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", None if self.size is None else count(self.size, "A Group's size"))
        object.__setattr__(self, "stride", count(self.stride, "A Group's stride"))


def group_size(group: Group | None = None) -> int:
    """Return how many replicas the group has, as a Python number."""
    return _grouping(group).size


def replica_index(group: Group | None = None) -> torch.Tensor:
    """Return this replica's position in its group, as an int64 scalar that only the device knows."""
    recorder, grouping = active.get(), _grouping(group)
    return recorder.emit("ReplicaIndex", ops.Position(grouping)) if recorder else torch.tensor(0)


def all_reduce(x: T, group: Group | None = None, op: str = "sum") -> T:
    """Give each member the "sum", "mean", "max" or "min" of the members' tensors."""
    grouping, operator = _grouping(group), _operator(op, x)
    return _applied("AllReduce", ops.Reduce(grouping, operator), x, grouping)


def all_gather(x: T, group: Group | None = None, dim: int = 0) -> T:
    """Join the members' tensors along `dim`, in their order. Scalars give a vector."""
    grouping, x = _grouping(group), x.reshape((1,)) if _shape(x) == () else x
    axis = _axis(dim, x)
    return _applied("AllGather", lambda x: _joined(ops.Stack(grouping)(x), axis), x, grouping)


def reduce_scatter(x: T, group: Group | None = None, dim: int = 0, op: str = "sum") -> T:
    """Take the "sum" or "mean" of the members' tensors, cut it into equal parts along `dim`, and give i part i."""
    grouping = _grouping(group)
    require(op in ("sum", "mean"), f"reduce_scatter takes the op 'sum' or 'mean', not {op!r}.")
    scatter, axis = ops.SumAndDeal(grouping, _operator(op, x)), _axis(dim, x, grouping.size)
    return _applied("ReduceScatter", lambda x: scatter(_cut(x, axis, grouping.size)), x, grouping)


def all_to_all(x: T, group: Group | None = None, split_dim: int = 0, concat_dim: int = 0) -> T:
    """Cut `x` into equal parts along `split_dim`, send part i to member i, and join what arrives along `concat_dim`."""
    grouping = _grouping(group)
    split, concat = _axis(split_dim, x, grouping.size), _axis(concat_dim, x)
    exchange = ops.Exchange(grouping)
    return _applied("AllToAll", lambda x: _joined(exchange(_cut(x, split, grouping.size)), concat), x, grouping)


def copy_to_group(x: T, group: Group | None = None) -> T:
    """Begin a tensor-parallel part: return `x`, which must be equal on all members, and all-reduce its gradient."""
    grouping = _grouping(group)
    return _applied("CopyToGroup", ops.CopyToGroup(grouping), x, grouping)


def reduce_from_group(x: T, group: Group | None = None) -> T:
    """End a tensor-parallel part: sum the members' tensors, with no communication in the backward pass.

    All members must go on alike, up to the loss or the next `copy_to_group`. If they do not, use `all_reduce`.
    """
    grouping = _grouping(group)
    return _applied("ReduceFromGroup", ops.ReduceFromGroup(grouping, _operator("sum", x)), x, grouping)


def _applied(name: str, build: Callable[[Value], Value], x: T, grouping: Grouping) -> T:
    _shape(x)
    if isinstance(x, Value):
        return build(x) if grouping.size > 1 else x
    recorder = active.get()
    return recorder.emit(name, build, x).to(x.dtype) if recorder and grouping.size > 1 else x.clone()


def _grouping(group: Group | None) -> Grouping:
    group = Group() if group is None else group
    require(isinstance(group, Group), f"Expected a poptorch.collectives.Group, such as Group(4), but got {group!r}.")
    replicas = _replicas()
    try:
        return Grouping.strided(replicas, group.stride, group.size)
    except GroupingError as error:
        where = "" if active.get() else " Outside an executor there is one replica."
        raise Error(f"{group} does not fit the replication factor. {error}{where}") from None


def _replicas() -> int:
    """A custom op's `expand` and `grad` may run after the recording, while the compiler builds on its Ir."""
    if recorder := active.get():
        return recorder.ir.replicas
    try:
        ir = getattr(current_emitter(), "ir", None)
    except LookupError:
        return 1
    return ir.replicas if ir else 1


def _shape(x: Any) -> tuple[int, ...]:
    require(isinstance(x, torch.Tensor | Value), f"A collective takes one tensor, not {type(x).__name__}.")
    require(isinstance(x, Value) or not x.is_complex(), "A collective takes real numbers. Use torch.view_as_real.")
    return tuple(x.shape)


def _operator(op: str, x: T) -> Operator:
    require(op in _OPERATORS, f"Unknown op {op!r}. Use one of {list(_OPERATORS)}.")
    _shape(x)
    has_floats = is_float(x.dtype) if isinstance(x, Value) else x.is_floating_point()
    is_bool = x.dtype == (bool if isinstance(x, Value) else torch.bool)
    require(has_floats or op != "mean", f"A mean needs floating-point numbers, not {x.dtype}. Convert the tensor.")
    require(not is_bool or op != "sum", "A sum needs numbers, not booleans. Convert the tensor, or use 'max'.")
    return _OPERATORS[op]


def _axis(dim: int, x: T, parts: int = 1) -> int:
    shape = _shape(x)
    require(-len(shape) <= dim < len(shape), f"A tensor of shape {list(shape)} has no dimension {dim}.")
    require(
        shape[dim] % parts == 0,
        f"Dimension {dim} of a tensor of shape {list(shape)} cannot be cut into {parts} equal parts, one for each "
        "member of the group. Pad it, or choose another dimension or group.",
    )
    return dim % len(shape)


def _cut(x: Value, axis: int, parts: int) -> Value:
    """Return the parts along a new first axis."""
    return move_axis(x.reshape((*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])), axis, 0)


def _joined(parts: Value, axis: int) -> Value:
    number, *shape = parts.shape
    return move_axis(parts, 0, axis).reshape((*shape[:axis], number * shape[axis], *shape[axis + 1 :]))
