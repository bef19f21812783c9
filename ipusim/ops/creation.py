"""Ops that have no inputs."""

from __future__ import annotations

import numpy as np

from ipusim.arrays import zeros
from ipusim.op import Op
from ipusim.types import UINT32, TensorType, carrier, check


class Full(Op):
    """A tensor filled with one number. It is not rounded to 16 bits, so an optimizer's 1e-8 or 1/n is not lost."""

    type: TensorType
    value: float
    exact = True
    differentiable = False

    def infer(self) -> TensorType:
        if self.type.dtype.kind in "iu":
            limits = np.iinfo(self.type.dtype)
            check(
                limits.min <= self.value <= limits.max,
                f"The number {self.value} does not fit in {limits.dtype}, which holds {limits.min} to {limits.max}. "
                "Cast the tensor to a type that holds it.",
            )
        return self.type

    def run(self) -> np.ndarray:
        shape, dtype = (1, *self.type.shape), carrier(self.type.dtype)
        return zeros(shape, dtype) if str(self.value) in ("0", "0.0") else np.full(shape, self.value, dtype)


class ReplicaIndex(Op):
    """The replica's number among all replicas of all ranks. The engine supplies it."""

    exact = True
    differentiable = False

    def infer(self) -> TensorType:
        return TensorType((), UINT32)
