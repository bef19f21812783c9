"""The operators that a reduction can apply."""

from __future__ import annotations

from enum import Enum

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
        """What joins two subtrees."""
        return _COMBINE[self]

    def prepare(self, x: np.ndarray) -> np.ndarray:
        """Return members' data as the tree's leaves. Narrow floats are summed in float32, and rounded by `finish`."""
        if self in (Operator.AND, Operator.OR):
            return x.astype(bool, copy=False)
        if x.itemsize < 4 and x.dtype.kind in "fV":  # "V" is the kind of bfloat16 and most float8 types.
            x = x.astype(np.float32)
        return x * x if self is Operator.SQUARE_ADD else x

    def finish(self, total: np.ndarray, members: int, dtype: np.dtype) -> np.ndarray:
        """Turn the tree's root into the result, of type `dtype`."""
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
