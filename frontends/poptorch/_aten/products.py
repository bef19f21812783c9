"""Matrix products."""

from __future__ import annotations

from typing import cast

import numpy as np

from ipusim.graph import Tensor
from ipusim.ops.elementwise import where
from ipusim.ops.logic import And, Not
from ipusim.ops.matmul import MatMul, matmul
from ipusim.ops.padding import pad
from ipusim.ops.shape import Transpose, reduce_sum
from ipusim.types import INT32
from ipusim.value import Value, constant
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
    """Multiply each run of rows by its own matrix. Shapes are fixed, so every matrix meets every row, most as zeros."""
    rows = constant(np.arange(x.shape[0], dtype=INT32).reshape(1, -1, 1))
    ends = ends.astype(INT32).reshape((*ends.shape, 1, 1))
    own = And()(Not()(rows < pad(ends, [(1, -1), (0, 0), (0, 0)])), rows < ends)
    return reduce_sum(matmul(where(own, x.reshape((1, *x.shape)), 0), matrices.astype(x.dtype)), (0,))
