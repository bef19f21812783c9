"""Solves, Cholesky factors and determinants. `decompositions` writes the other forms with these."""

from __future__ import annotations

from ipusim.ops.debugging import Abort
from ipusim.ops.determinant import Determinant
from ipusim.ops.linear_systems import Cholesky, LogDeterminant, Solve
from ipusim.ops.shape import move_axis
from ipusim.value import Value
from poptorch._aten.registry import Call, converts


def _transposed_if(condition: bool, x: Value) -> Value:
    return move_axis(x, x.rank - 2, x.rank - 1) if condition else x


@converts("_linalg_solve_ex")
def _solve(c: Call, a: Value, b: Value, left: bool = True, check_errors: bool = False) -> tuple[Value | None, ...]:
    if b.rank == 1 or b.shape == a.shape[:-1]:
        b = b.reshape((*b.shape, 1))
    x, singular = Solve().apply(_transposed_if(not left, a), _transposed_if(not left, b))
    if check_errors:
        _check(c, singular, "linalg.solve_ex")
    return _transposed_if(not left, x), None, None, singular


@converts("linalg_cholesky_ex")
def _cholesky(c: Call, a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    factor, failed = Cholesky().apply(_transposed_if(upper, a))
    if check_errors:
        _check(c, failed, "linalg.cholesky_ex")
    return _transposed_if(upper, factor), failed


@converts("_linalg_check_errors")
def _check(c: Call, failed: Value, function: str, is_matrix: bool = False) -> None:
    fault = "not positive-definite" if "cholesky" in function else "singular"
    message = f"{function}, {c.recorder.describe_caller()}, got a matrix that is {fault}."
    Abort(f"{message} Add a small multiple of the identity to it.").apply(failed)


@converts("_linalg_det")
def _determinant(c: Call, a: Value) -> Value:
    return Determinant()(a)


@converts("_linalg_slogdet")
def _log_determinant(c: Call, a: Value) -> tuple[Value, ...]:
    return LogDeterminant().apply(a)
