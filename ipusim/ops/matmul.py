"""Matrix multiplication."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import aligned
from ipusim.ops.shape import unbroadcast
from ipusim.pool import map_shares
from ipusim.types import TensorType, broadcast_shape, check, check_same_dtype
from ipusim.value import Value

Tile = tuple[slice, slice]

# With so few rows, or so short an inner axis, a product is bound by memory rather than by arithmetic.
_THIN = 16
# Up to this many multiplications OpenBLAS has kernels that read their operands in place, without packing them first.
_UNPACKED_PRODUCT = 1_000_000
_LARGE_OUTER_PRODUCT = 1 << 15
_PARALLEL_PRODUCT = 1 << 25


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
        a, b = self.oriented(*aligned((a, b)))
        if a.dtype == np.float32 and a.ndim == 3 and is_outer_product(a.shape[1], a.shape[2], b.shape[2]):
            from ipusim.compiled.outer_products import outer_products  # Loads LLVM.

            return outer_products(a, b)
        tiles = _tiles(*a.shape[-2:], b.shape[-1])
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim > 3 else (max(len(a), len(b)),)
        shape = (*batch, a.shape[-2], b.shape[-1])
        if len(tiles) == 1 and (a.ndim == 3 or math.prod(shape) * a.shape[-1] < _PARALLEL_PRODUCT):
            return np.matmul(a, b)
        result = np.empty(shape, a.dtype)

        def multiply_tiles(share: Sequence[Tile]) -> None:
            for rows, columns in share:
                np.matmul(a[..., rows, :], _panel(b, columns, a.shape[-2]), out=result[..., rows, columns])

        def multiply_matrices(share: Sequence[int]) -> None:
            part = slice(share[0], share[-1] + 1)
            left, right = (x if x.shape[1] == 1 else x[:, part] for x in (a, b))
            np.matmul(left, right, out=result[:, part])

        if len(tiles) > 1:
            map_shares(multiply_tiles, tiles)
        else:  # Many small products, as in attention.
            map_shares(multiply_matrices, range(shape[1]))
        return result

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
    return 0 < k <= _THIN and m * n > max(_LARGE_OUTER_PRODUCT, 4 * k * (m + n))


@lru_cache(maxsize=1024)
def _tiles(m: int, k: int, n: int) -> list[Tile]:
    """Cut the result of an (m, k) by (k, n) product. The cut follows from the shapes alone, so it changes no bit."""
    height, width = m, n
    if m <= _THIN and m * k * n > _UNPACKED_PRODUCT // 4:  # A panel of weights stays in cache for all replicas.
        width = max(16, min(64, _UNPACKED_PRODUCT // (m * k) // 16 * 16))
    elif m * k * n >= _PARALLEL_PRODUCT:  # Pieces for the pool, few and large: each packs an operand again.
        parts = 2 if m * k * n < 16 * _PARALLEL_PRODUCT else 4 if m * k * n < 64 * _PARALLEL_PRODUCT else 8
        height, width = (_even_part(m, -(-m // parts)), n) if m >= n else (m, _even_part(n, -(-n // parts)))
    rows, columns = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)] if length else [slice(0, 0)]
        for length, step in ((m, height), (n, width))
    )
    return [(part, other) for part in rows for other in columns]


def _panel(b: np.ndarray, columns: slice, m: int) -> np.ndarray:
    # Rows of a wide matrix lie a power of two apart, and would evict each other from the cache.
    is_scattered = m <= _THIN < b.shape[-2] and b.strides[-1] == b.itemsize
    return np.ascontiguousarray(b[..., columns]) if is_scattered else b[..., columns]


def _even_part(length: int, limit: int) -> int:
    """A step of about `limit` at most, a multiple of the vector width, that cuts `length` into near-equal parts."""
    parts = -(-length // limit)
    return length if parts == 1 else -(-length // (16 * parts)) * 16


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
