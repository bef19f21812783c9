"""Ways to apply a rule that several math ops share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ipusim.op import Op
from ipusim.types import FLOAT32
from ipusim.value import Value
from popxl.building import Rule, apply, operands
from popxl.tensor import Tensor


def apply_binary(rule: Rule, lhs: Any, rhs: Any) -> Tensor:
    """Either side may be a number or an array."""
    lhs, rhs = operands(lhs, rhs)
    return apply(rule, lhs=lhs, rhs=rhs)


def through_floats(op: Op) -> Rule:
    """PopXL lets a function of real numbers take integers. They are computed in float32, and truncated."""
    return lambda x: op(x.astype(FLOAT32)).astype(x.dtype) if x.dtype.kind in "iu" else op(x)


def with_factors(apply_rule: Callable[..., Tensor], rule: Rule, /, **arguments: Any) -> Tensor:
    """Call `apply` or `apply_in_place` with a rule whose arguments, in order, may also be numbers or None."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}

    def on_tensors(*values: Value) -> Any:
        return rule(*(arguments | dict(zip(tensors, values))).values())

    return apply_rule(on_tensors, **tensors)
