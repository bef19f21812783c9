"""The operators that a reduction can apply."""

from __future__ import annotations

from enum import Enum

import ml_dtypes
import numpy as np


class Operator(Enum):
    """A reduction is `finish(tree of combine over prepare(x))`. LOCAL reduces nothing: each member keeps its own."""

    ADD = "add"
    MEAN = "mean"
    MUL = "mul"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"
    SQUARE_ADD = "square_add"
    LOCAL = "local"

    @property
    def combine(self) -> np.ufunc:
        return _COMBINE[self]

    def prepare(self, x: np.ndarray) -> np.ndarray:
        if self in (Operator.AND, Operator.OR):
            return x.astype(bool, copy=False)
        if x.dtype in (np.float16, ml_dtypes.bfloat16):  # Summed in float32, and rounded once by `finish`.
            x = x.astype(np.float32)
        return x * x if self is Operator.SQUARE_ADD else x

    def finish(self, total: np.ndarray, members: int, dtype: np.dtype) -> np.ndarray:
        if self is Operator.MEAN:
            total = total / members
        return total.astype(dtype, copy=False)


_COMBINE: dict[Operator, np.ufunc] = {
    Operator.ADD: np.add,
    Operator.MEAN: np.add,
    Operator.SQUARE_ADD: np.add,
    Operator.MUL: np.multiply,
    Operator.MIN: np.minimum,
    Operator.MAX: np.maximum,
    Operator.AND: np.logical_and,
    Operator.OR: np.logical_or,
}
