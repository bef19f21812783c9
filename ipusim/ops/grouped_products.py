"""Products in which runs of lines each have their own matrix, as the tokens of a mixture of experts do.

`ends` has, for each matrix, the line before which its run ends. Lines after the last run belong to none.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.kernels import DEPTH
from ipusim.kernels.contraction import contract, repays_compiling
from ipusim.op import Op
from ipusim.ops.gather import check_indices
from ipusim.ops.shape import with_rows
from ipusim.types import TensorType, check, check_same_dtype
from ipusim.value import Value

_LINES = 8  # Products are padded to a multiple of this many lines, so that few shapes need a plan.


class GroupedMatMul(Op):
    """Multiply each run of `x`, `[lines, k]`, by its entry of `matrices`, `[runs, k, n]`. Other lines give zeros."""

    transpose: bool = False
    """The matrices are `[runs, n, k]`."""

    def infer(self, x: TensorType, matrices: TensorType, ends: TensorType) -> TensorType:
        check_same_dtype(x, matrices)
        check_indices(ends)
        fits = (x.rank, matrices.rank, ends.shape) == (2, 3, matrices.shape[:1]) and x.size and matrices.size
        check(
            fits and x.shape[1] == matrices.shape[1 + self.transpose], "Expected [lines, k], [runs, k, n] and [runs]."
        )
        return x.with_shape((x.shape[0], matrices.shape[2 - self.transpose]))

    def run(self, x: np.ndarray, matrices: np.ndarray, ends: np.ndarray) -> np.ndarray:
        matrices = matrices.mT if self.transpose else matrices
        rows, (lines, k), n = max(map(len, (x, matrices, ends))), x.shape[1:], matrices.shape[-1]
        compiled = repays_compiling(x.dtype, lines * k * n)
        if rows > 1 and not (compiled and len(matrices) == 1):  # Only the compiled product may merge replicas.
            return np.concatenate(
                [GroupedMatMul().run(*(a[i % len(a), None] for a in (x, matrices, ends))) for i in range(rows)]
            )
        runs = (np.arange(lines) >= with_rows(run_bounds(ends, lines), rows)[:, 1:, None]).sum(1).reshape(-1)
        order, starts = np.argsort(runs, kind="stable"), np.cumsum([0, *np.bincount(runs, minlength=ends.shape[1] + 1)])
        grouped = x.reshape(-1, k).take(np.append(order, order[:1].repeat(_LINES)) % (len(x) * lines), 0)
        products = np.empty((len(grouped), n), x.dtype)
        for matrix, start, stop in zip(matrices[0], starts, starts[1:]):
            if start < stop:  # The padding spills into the next run, which is written later.
                own = slice(start, stop + (start - stop) % _LINES)
                contract(grouped[None, own], matrix[None], products[None, own], 0, 1, compiled)
        products[starts[-2] :] = 0
        return products.take(np.argsort(order), 0).reshape(rows, lines, n)

    def grad(self, dy: Value, x: Value, matrices: Value, ends: Value, y: Value) -> tuple[Value, Value, None]:
        factors = (dy, x) if self.transpose else (x, dy)
        return GroupedMatMul(not self.transpose)(dy, matrices, ends), GroupedOuterProduct()(*factors, ends), None

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * inputs[0].size * outputs[0].shape[1]


class GroupedOuterProduct(Op):
    """For each run, the sum of the outer products of its lines of `a` and `b`."""

    def infer(self, a: TensorType, b: TensorType, ends: TensorType) -> TensorType:
        return a.with_shape((*ends.shape, a.shape[1], b.shape[1]))

    def run(self, a: np.ndarray, b: np.ndarray, ends: np.ndarray) -> np.ndarray:
        rows, lines = max(map(len, (a, b, ends))), a.shape[1]
        result = np.empty((rows, ends.shape[1], a.shape[2], b.shape[2]), a.dtype)
        compiled = repays_compiling(a.dtype, lines * result[0, 0].size)
        for own, left, right, bounds in zip(result, *(with_rows(x, rows) for x in (a, b, run_bounds(ends, lines)))):
            for out, start, stop in zip(own, bounds, bounds[1:]):
                if start < stop:
                    contract(left[None, start:stop].mT, right[None, start:stop], out[None], 0, 1, compiled)
                else:
                    out[...] = 0
        return result

    def is_thin(self, a: TensorType, b: TensorType, ends: TensorType) -> bool:
        """Tell whether the products are compiled, and together far larger than their factors."""
        (lines, m), n = a.shape, b.shape[1]
        return lines <= DEPTH and repays_compiling(a.dtype, lines * m * n) and ends.size * m * n > 2 * (a.size + b.size)

    def grad(self, dy: Value, a: Value, b: Value, ends: Value, y: Value) -> tuple[Value, Value, None]:
        return GroupedMatMul(True)(b, dy, ends), GroupedMatMul()(a, dy, ends), None

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * inputs[0].size * inputs[1].shape[1]


def run_bounds(ends: np.ndarray, lines: int) -> np.ndarray:
    """Return 0 and then the ends, each within the lines and no less than the one before."""
    starts = np.zeros((len(ends), 1), np.intp)
    return np.maximum.accumulate(np.concatenate([starts, np.minimum(ends.astype(np.intp), lines)], 1), 1)
