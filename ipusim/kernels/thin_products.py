"""Products with a short inner axis, alone or summed over replicas, for callers that have arrays rather than terms."""

from __future__ import annotations

import numpy as np

from ipusim.formats import Overflow
from ipusim.kernels.term_tables import write_each, write_sum
from ipusim.kernels.terms import Dense, Matrices, Product, TermRows, rounded
from ipusim.types import FLOAT16


def outer_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` for float32 (rows, m, k) and (rows, k, n), where either may have one row."""
    result = np.empty((max(len(a), len(b)), a.shape[1], b.shape[2]), np.float32)
    write_each(_products(a, b, None), result)
    return result


def sum_of_outer_products(a: np.ndarray, b: np.ndarray, half: Overflow | None) -> np.ndarray:
    """Return the tree sum of `a @ b` over a power of two of rows. With `half`, each product is rounded to float16."""
    write_sum(_products(a, b, half), [], result := np.empty((a.shape[1], b.shape[2]), np.float32))
    return result


def _products(a: np.ndarray, b: np.ndarray, half: Overflow | None) -> Matrices:
    count = max(len(a), len(b))
    product = Product(*(TermRows(Dense(np.ascontiguousarray(x)), np.arange(count) % len(x)) for x in (a.mT, b)))
    return Matrices.of(rounded(product, count, FLOAT16, half) if half else product, (a.shape[1], b.shape[2]), count)
