"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import aligned
from ipusim.ops.shape import unbroadcast
from ipusim.types import TensorType, broadcast_shape, check, check_same_dtype
from ipusim.value import Value


class MatMul(Op):
    """Operands have rank 2 or more, and their leading axes broadcast. Products accumulate in float32."""

    transpose_a: bool = False
    transpose_b: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        check_same_dtype(a, b)
        check(min(a.rank, b.rank) >= 2, "Both operands need at least two axes.")
        m, k = a.shape[-2:][:: -1 if self.transpose_a else 1]
        inner, n = b.shape[-2:][:: -1 if self.transpose_b else 1]
        check(k == inner, f"Mismatched input sizes: cannot multiply {m} x {k} by {inner} x {n}.")
        return a.with_shape((*broadcast_shape(a.shape[:-2], b.shape[:-2]), m, n))

    def run(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if np.may_share_memory(a, b):  # NumPy would switch to syrk, which rounds differently.
            b = b.copy()
        a, b = aligned((a, b))
        return np.matmul(a.mT if self.transpose_a else a, b.mT if self.transpose_b else b)

    def grad(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        ta, tb = self.transpose_a, self.transpose_b
        da = MatMul(tb, True)(b, dy) if ta else MatMul(False, not tb)(dy, b)
        db = MatMul(True, ta)(dy, a) if tb else MatMul(not ta, False)(a, dy)
        return unbroadcast(da, a), unbroadcast(db, b)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[-2 if self.transpose_a else -1]


def matmul(a: Value, b: Value) -> Value:
    """Multiply as `np.matmul` does, vectors included."""
    check(a.rank and b.rank, f"MatMul does not take scalars, but got {a.type} and {b.type}. Use a multiplication.")
    if b.rank == 1:
        column = matmul(a, b.reshape((*b.shape, 1)))
        return column.reshape(column.shape[:-1])
    if b.rank == 2 and a.rank != 2:  # One large product, whose weight gradient needs no sum over the batch.
        rows = int(np.prod(a.shape[:-1]))
        return MatMul()(a.reshape((rows, a.shape[-1])), b).reshape((*a.shape[:-1], b.shape[1]))
    if a.rank == 1:
        row = MatMul()(a.reshape((1, *a.shape)), b)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    return MatMul()(a, b)
