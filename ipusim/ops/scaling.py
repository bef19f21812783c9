"""What loss scaling needs beyond ordinary arithmetic."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.types import FLOAT16, TensorType, check_float


class AsHalf(Op):
    """A 16-bit tensor that keeps its input's float32 value, so that only what is computed from it is rounded."""

    dtype: np.dtype = FLOAT16
    exact = True
    differentiable = False

    def infer(self, x: TensorType) -> TensorType:
        check_float(x)
        return x.with_dtype(self.dtype)

    def run(self, x: np.ndarray) -> np.ndarray:
        return x
