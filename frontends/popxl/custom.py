"""Lets a `poprep.CustomOp` be called on PopXL's tensors."""

from __future__ import annotations

from collections.abc import Sequence

from poprep.compiler.custom import ADDERS, CustomOp
from popxl.building import apply, operands
from popxl.tensor import Tensor


def _add_op(op: CustomOp, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return apply(op.apply, *operands(*inputs), name=type(op).__name__)


ADDERS[Tensor] = _add_op
