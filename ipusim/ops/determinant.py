"""Determinants of the matrices in the last two axes."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.types import TensorType, check, check_float
from ipusim.value import Value


class Determinant(Op):
    def infer(self, x: TensorType) -> TensorType:
        check_float(x)
        check(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"A determinant needs square matrices, but got {x}.")
        return x.with_shape(x.shape[:-2])

    def run_row(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.det(x), x.dtype)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return dy.reshape((*dy.shape, 1, 1)) * Cofactors()(x)


class Cofactors(Op):
    """The derivative of the determinant. It is found from singular values, so a matrix need not have an inverse."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def run_row(self, x: np.ndarray) -> np.ndarray:
        is_finite = np.isfinite(x).all((-2, -1), keepdims=True)  # LAPACK raises on the other matrices.
        left, values, right = np.linalg.svd(np.where(is_finite, x, 0).astype(np.float64))
        product_of_others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
        sign = np.sign(np.linalg.det(left @ right))[..., None, None]
        return np.where(is_finite, sign * (left * product_of_others[..., None, :]) @ right, np.nan).astype(x.dtype)
