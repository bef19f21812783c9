"""The two operations that a convolution is made of, on views of its operands: compiled, or else in NumPy."""

from __future__ import annotations

import math

import numpy as np

from ipusim import kernels
from ipusim.types import carrier

# A smaller product takes microseconds, and a program that has only those need not load LLVM.
_COMPILED_PRODUCTS = 1 << 14


def repays_compiling(dtype: np.dtype, products: int) -> bool:
    """The two forms round differently, so the choice rests on the multiplications of one replica."""
    return products >= _COMPILED_PRODUCTS and carrier(dtype) == np.float32


def contract(a: np.ndarray, b: np.ndarray, out: np.ndarray, batch: int, terms: int, compiled: bool) -> None:
    """Set `out[r, *batch, *i, j]` to the sum of `a[r, *batch, *i, *k] * b[r, *batch, *k, j]` over all k.

    `batch` and `terms` count the axes of batch and k. Rows and batches broadcast, and no array is empty.
    """
    if compiled:
        kernels.multiply(a, b[(slice(None),) * (1 + batch) + (None,) * (out.ndim - batch - 2)], out, terms)
        return
    inner = math.prod(a.shape[-terms:])
    for row, result in enumerate(out):
        left, right = np.ascontiguousarray(a[row % len(a)]), np.ascontiguousarray(b[row % len(b)])
        left, right = left.reshape(*left.shape[:batch], -1, inner), right.reshape(*right.shape[:batch], inner, -1)
        result[...] = np.matmul(left, right).reshape(result.shape)


def copy(target: np.ndarray, source: np.ndarray | float, compiled: bool) -> None:
    if compiled:
        kernels.assign(target, source)
    else:
        target[...] = source
