"""Solving with the square matrices in the last two axes, and factorising them. The kernels work in float64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.op import Op
from ipusim.ops.elementwise import widened
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import broadcast_to, move_axis, unbroadcast
from ipusim.types import INT32, TensorType, broadcast_shape, check, check_float, check_same_dtype
from ipusim.value import Value, constant


class Solve(Op):
    """The `x` of `a @ x = b`, and for each matrix of `a` a 1 if it is singular, in which case `x` is NaN."""

    def infer(self, a: TensorType, b: TensorType) -> tuple[TensorType, TensorType]:
        _check_square(a)
        check_same_dtype(a, b)
        check(b.shape[-2:-1] == a.shape[-1:], f"The right-hand sides, {b}, must have as many rows as {a}.")
        x = b.with_shape((*broadcast_shape(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
        return x, TensorType(a.shape[:-2], INT32)

    def run_row(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wide = a.astype(np.float64)
        is_singular = np.linalg.slogdet(wide).sign == 0  # NumPy would raise for the whole batch.
        x = np.linalg.solve(np.where(is_singular[..., None, None], np.nan, wide), b)
        return x.astype(a.dtype), is_singular.astype(INT32)

    def grad(self, dy: tuple[Value, None], a: Value, b: Value, x: Value, singular: Value) -> tuple[Value, Value]:
        db = solve(_transposed(a), dy[0])
        return unbroadcast(-MatMul(transpose_b=True)(db, x), a), unbroadcast(db, b)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * inputs[0].shape[-1] * (inputs[0].size // 3 + outputs[0].size)


class Cholesky(Op):
    """The lower factor of a symmetric matrix, of which the lower triangle is read. The gradient is symmetric.

    The second result is the size of the first leading minor that is not positive, or 0 if there is none.
    """

    def infer(self, a: TensorType) -> tuple[TensorType, TensorType]:
        _check_square(a)
        return a, TensorType(a.shape[:-2], INT32)

    def run_row(self, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # NumPy's own raises for the whole batch, and does not say where it failed.
        factor, failed = np.zeros(a.shape), np.zeros(a.shape[:-2], INT32)
        for j in range(a.shape[-1]):
            column = a[..., j:, j] - (factor[..., j:, :j] @ factor[..., j, :j, None])[..., 0]
            failed = np.where((failed == 0) & ~(column[..., 0] > 0), j + 1, failed)
            factor[..., j:, j] = column / np.sqrt(column[..., :1])
        return factor.astype(a.dtype), failed

    def grad(self, dy: tuple[Value, None], a: Value, factor: Value, failed: Value) -> Value:
        size, upper = a.shape[-1], _transposed(widened(factor))
        halves = constant((np.tri(size) / 2 - np.eye(size) / 4).astype(upper.dtype))
        half = solve(upper, _transposed(solve(upper, MatMul()(upper, widened(dy[0])) * halves)))
        return (half + _transposed(half)).astype(a.dtype)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return inputs[0].size * inputs[0].shape[-1] // 3


class LogDeterminant(Op):
    """The determinant's sign, and the logarithm of its magnitude."""

    def infer(self, a: TensorType) -> tuple[TensorType, TensorType]:
        _check_square(a)
        return (a.with_shape(a.shape[:-2]),) * 2

    def run_row(self, a: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(y, a.dtype) for y in np.linalg.slogdet(a.astype(np.float64))]

    def grad(self, dy: tuple[Value | None, Value | None], a: Value, sign: Value, y: Value) -> Value | None:
        identity = broadcast_to(constant(np.eye(a.shape[-1], dtype=np.float32)).astype(a.dtype), a.shape)
        return dy[1] and solve(_transposed(a), identity * dy[1].reshape((*y.shape, 1, 1)))


def solve(a: Value, b: Value) -> Value:
    """Return the `x` of `a @ x = b`."""
    return Solve().apply(a, b)[0]


def _transposed(x: Value) -> Value:
    return move_axis(x, x.rank - 2, x.rank - 1)


def _check_square(a: TensorType) -> None:
    check_float(a)
    check(a.rank >= 2 and a.shape[-1] == a.shape[-2], f"Expected square matrices, but got {a}.")
