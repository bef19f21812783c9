"""Matrix products."""

from __future__ import annotations

from typing import cast

from ipusim.graph import Tensor
from ipusim.ops.grouped_products import GroupedMatMul
from ipusim.ops.matmul import MatMul, matmul
from ipusim.ops.shape import Transpose, reduce_sum
from ipusim.value import Value
from poptorch._aten.registry import Call, converts


@converts("mm bmm mv dot vdot")
def _product(c: Call, a: Value, b: Value) -> Value:
    """A linear layer's weight arrives transposed. The product reads it as it is stored, and so does its gradient."""
    source = cast(Tensor, b).producer
    if source and a.rank == 2 and source.op == Transpose((1, 0)):
        return MatMul(transpose_b=True)(a, source.inputs[0])
    return matmul(a, b)


@converts("addmm addmv baddbmm addbmm")
def _product_and_sum(c: Call, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if alpha == 0:  # As in PyTorch, a NaN in a term that counts for nothing does not spread.
        return x * beta if beta else c.cast(0)
    y = _product(c, a, b)
    y = reduce_sum(y, (0,)) if c.name == "addbmm" else y
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (x if beta == 1 else x * beta)


def grouped_matmul(x: Value, matrices: Value, ends: Value) -> Value:
    """Multiply each run of rows by its own matrix. Like a linear layer's weight, the matrices may arrive transposed."""
    source = cast(Tensor, matrices).producer
    is_transposed = bool(source and source.op == Transpose((0, 2, 1)))
    stored = source.inputs[0] if source and is_transposed else matrices
    return GroupedMatMul(is_transposed)(x, stored.astype(x.dtype), ends)
