"""The operators of collectives."""

from __future__ import annotations

from typing import Literal, get_args

from popart.bindings import CollectiveOperator

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]


def to_collective_op(op: CollectiveOps | CollectiveOperator) -> CollectiveOperator:
    """Return the operator with a name such as "add". Raises `ValueError` for an unknown name."""
    if isinstance(op, CollectiveOperator):
        return op
    if op not in get_args(CollectiveOps):
        raise ValueError(f"Not a valid op: {op!r}. Choose one of {get_args(CollectiveOps)}.")
    return next(member for member in CollectiveOperator if member._core.value == op)
