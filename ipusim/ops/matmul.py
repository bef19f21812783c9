"""Matrix multiplication."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from ipusim import kernels
from ipusim.kernels.contraction import repays_compiling
from ipusim.op import Op
from ipusim.ops.elementwise import aligned
from ipusim.ops.shape import unbroadcast
from ipusim.types import Shape, TensorType, broadcast_shape, carrier, check, check_same_dtype
from ipusim.value import Value

_LARGE_OUTER_PRODUCT = 1 << 15
_FEWEST_COLUMNS = 4  # The compiled kernel runs its vectors along the columns.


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
        a, b = self.oriented(*aligned((a, b)))
        return _kernel_for(a.shape[1:], b.shape[1:], a.dtype)(a, b)

    def is_compiled(self, a: TensorType, b: TensorType) -> bool:
        return _kernel_for(*self._oriented_shapes(a, b), carrier(a.dtype)) is _in_tiles

    def is_thin(self, a: TensorType, b: TensorType) -> bool:
        """Tell whether this is one compiled product whose factors are far smaller than it."""
        (*a_batch, m, k), (*b_batch, _, n) = self._oriented_shapes(a, b)
        return math.prod(a_batch + b_batch) == 1 and is_outer_product(m, k, n) and self.is_compiled(a, b)

    def _oriented_shapes(self, a: TensorType, b: TensorType) -> list[Shape]:
        pairs = (a.shape, self.transpose_a), (b.shape, self.transpose_b)
        return [(*shape[:-2], shape[-1], shape[-2]) if swapped else shape for shape, swapped in pairs]

    def oriented(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return a.mT if self.transpose_a else a, b.mT if self.transpose_b else b

    def grad(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        ta, tb = self.transpose_a, self.transpose_b
        da = MatMul(tb, True)(b, dy) if ta else MatMul(False, not tb)(dy, b)
        db = MatMul(True, ta)(dy, a) if tb else MatMul(not ta, False)(a, dy)
        return unbroadcast(da, a), unbroadcast(db, b)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[-2 if self.transpose_a else -1]


def is_outer_product(m: int, k: int, n: int) -> bool:
    """Tell whether the result is large, and far larger than its factors, as a small batch's weight gradient is."""
    return k > 0 and m * n > max(_LARGE_OUTER_PRODUCT, 2 * k * (m + n))


@lru_cache(maxsize=1024)
def _kernel_for(a: Shape, b: Shape, dtype: np.dtype) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The kernels round differently, so the choice rests on the shapes of one replica."""
    if dtype == np.float32 and is_outer_product(a[-2], a[-1], b[-1]):
        return _in_tiles
    products = math.prod(broadcast_shape(a[:-2], b[:-2])) * a[-2] * a[-1] * b[-1]
    return _in_tiles if b[-1] >= _FEWEST_COLUMNS and repays_compiling(dtype, products) else _with_blas


def _in_tiles(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = np.empty((*map(max, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)
    return kernels.multiply(a, b[..., None, :, :], result)


def _with_blas(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # On one buffer NumPy would switch to syrk, which rounds differently.
    return np.matmul(a, b.copy("K") if np.may_share_memory(a, b) else b)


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
