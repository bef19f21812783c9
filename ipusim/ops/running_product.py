"""Running products."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.ops.padding import pad
from ipusim.ops.shape import with_rows
from ipusim.ops.slicing import sliced
from ipusim.types import TensorType, check_axis
from ipusim.value import Value


class CumProd(Op):
    """The product of each element and all before it along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_axis(self.axis, x)
        return x

    def run(self, x: np.ndarray) -> np.ndarray:
        return np.cumprod(x, self.axis + 1, x.dtype)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return CumProdGrad(self.axis)(dy, x)


class CumProdGrad(Op):
    """Works backwards along the axis, because dividing the products by each factor would fail on zeros."""

    axis: int

    def infer(self, dy: TensorType, x: TensorType) -> TensorType:
        return x

    def run(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        dx = with_rows(dy, max(len(dy), len(x))).copy()
        lines, factors = (np.moveaxis(a, self.axis + 1, 0) for a in (dx, x))
        for index in range(len(lines) - 1, 0, -1):
            lines[index - 1] += factors[index] * lines[index]
        lines[1:] *= factors[:-1].cumprod(0)
        return dx


def cumulative_product(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """Products along `axis`. `exclusive` leaves each element out of its own, and `reverse` starts at the end."""
    flip = {axis: slice(None, None, -1)} if reverse else {}
    y = CumProd(axis)(sliced(x, flip))
    if exclusive:
        y = pad(y, [(1, -1) if other == axis else (0, 0) for other in range(x.rank)], value=1)
    return sliced(y, flip)
