"""Comparison and logic. Logical ops take any dtype, and count all values but 0 as true."""

from __future__ import annotations

from ipusim.op import Op
from ipusim.ops import elementwise, logic
from ipusim.types import BOOL
from popxl import dtypes
from popxl.building import Rule, apply, as_tensor, operands
from popxl.ops.math.rules import apply_binary
from popxl.tensor import Tensor

__all__ = ["equal", "greater", "isfinite", "isinf", "isnan", "logical_and", "logical_not", "logical_or", "where"]


def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return booleans that are true where the elements are equal. `==` compares the tensors themselves instead."""
    return apply_binary(elementwise.Equal(), lhs, rhs)


def greater(input: Tensor, other: Tensor) -> Tensor:
    """Return booleans that are true where `input` is greater than `other`."""
    return apply_binary(elementwise.Greater(), input, other)


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return booleans that are true where neither element is 0."""
    return apply_binary(_on_booleans(logic.And()), lhs, rhs)


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return booleans that are true where either element is not 0."""
    return apply_binary(_on_booleans(logic.Or()), lhs, rhs)


def logical_not(t: Tensor) -> Tensor:
    """Return booleans that are true where the element is 0."""
    return apply(logic.Not(), t=t)


def isnan(t: Tensor) -> Tensor:
    """Return booleans that are true where the element is NaN."""
    return apply(logic.IsNaN(), t=t)


def isinf(t: Tensor) -> Tensor:
    """Return booleans that are true where the element is infinite, of either sign."""
    return apply(logic.IsInf(), t=t)


def isfinite(t: Tensor) -> Tensor:
    """Return booleans that are true where the element is neither NaN nor infinite."""
    return apply(logic.IsFinite(), t=t)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs` where `condition` holds and `rhs` elsewhere. All three broadcast."""
    condition, (lhs, rhs) = as_tensor(condition, dtypes.bool), operands(lhs, rhs)
    return apply(lambda c, a, b: elementwise.Where()(c.astype(BOOL), a, b), condition=condition, lhs=lhs, rhs=rhs)


def _on_booleans(op: Op) -> Rule:
    return lambda a, b: op(a.astype(BOOL), b.astype(BOOL))
