"""The ops of poptorch-experimental-addons."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy  # It loads its subpackages on first use.

from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter
from ipusim.ops.shape import move_axis
from ipusim.types import TensorType, check, check_float, check_same_dtype
from ipusim.value import Value
from poprep.addons.ops.base import AddonsComposite, AddonsOp
from poprep_collectives import Grouping, Operator


class AllReduceOneWay(AddonsComposite):
    """Sums over each group in the forward pass, or with `backwards` in the backward pass. The other is an identity."""

    grouping: Grouping
    backwards: bool
    effect = "collective"

    def expand(self, x: Value) -> Value:
        return x if self.backwards else AllReduce(self.grouping)(x)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return replace(self, backwards=not self.backwards)(dy)


class AllToAll(AddonsComposite):
    """Cuts the first axis into a part for each member. Part j of member i becomes part i of member j."""

    grouping: Grouping
    effect = "collective"

    def expand(self, x: Value) -> Value:
        count = self.grouping.size
        check(x.rank and x.shape[0] % count == 0, f"The first axis of {x.type} must be a multiple of {count} replicas.")
        by_receiver = move_axis(AllGather(self.grouping)(x.reshape((count, x.type.size // count))), 1, 0)
        return ReduceScatter(self.grouping, Operator.LOCAL)(by_receiver).reshape(x.shape)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return self(dy)


class AutogradProxy(AddonsComposite):
    """Returns its first input, but gives the gradient to its second."""

    def expand(self, x: Value, proxy: Value) -> Value:
        check(x.shape == proxy.shape, f"The value, {x.type}, and its proxy, {proxy.type}, must have one shape.")
        return x

    def grad(self, dy: Value, x: Value, proxy: Value, y: Value) -> tuple[None, Value]:
        return None, dy.astype(proxy.dtype)


class DistanceMatrix(AddonsOp):
    """The L1 or L2 distance of each row of `a` from each row of `b`. Equal rows give each other no gradient."""

    order: int

    def infer(self, a: TensorType, b: TensorType) -> list[TensorType]:
        check_float(a)
        check_same_dtype(a, b)
        check(a.rank == b.rank == 2 and a.shape[1] == b.shape[1], f"Expected rows of one length, but got {a} and {b}.")
        return [a.with_shape((a.shape[0], b.shape[0]))]

    def forward(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.spatial.distance.cdist(a, b, "minkowski", p=self.order)

    def backward(self, dy: np.ndarray, a: np.ndarray, b: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        da, db = np.zeros_like(a), np.zeros_like(b)
        for row in range(len(a)):  # All differences at once would take the memory that this op exists to save.
            slopes = a[row] - b
            if self.order == 1:
                slopes = np.sign(slopes)
            else:
                lengths = np.sqrt((slopes * slopes).sum(1, keepdims=True))
                slopes = slopes / np.where(lengths > 0, lengths, 1)
            terms = slopes * dy[row, :, None]
            da[row] = terms.sum(0)
            db -= terms
        return da, db


class RoundToFormat(AddonsOp):
    """Clips and rounds to a float format that has subnormals and no infinity, and keeps the input's type.

    A magnitude is rounded up if it lies more than `threshold` of the way to the next number of the format.
    """

    exponent_bits: int
    mantissa_bits: int
    differentiable = False

    def forward(self, x: np.ndarray, threshold: np.ndarray) -> np.ndarray:
        highest = 2 ** (self.exponent_bits - 1) - 1
        magnitude = np.minimum(np.abs(x, dtype=np.float64), 2.0**highest * (2 - 2.0**-self.mantissa_bits))
        step = np.ldexp(1.0, np.maximum(np.frexp(magnitude)[1] - 1, -highest) - self.mantissa_bits)
        return np.copysign(np.ceil(magnitude / step - threshold) * step, x)


class SimulatedQuant(AddonsComposite):
    """Rounds the value if `rounds_value`. Its `gradient` is "quantise" to round it, "ste" to pass it, or "stop".

    The other inputs are the thresholds of `RoundToFormat`, for the value and for the gradient.
    """

    exponent_bits: int
    mantissa_bits: int
    rounds_value: bool
    gradient: str

    def expand(self, x: Value, threshold: Value, gradient_threshold: Value) -> Value:
        check_float(x.type)
        return RoundToFormat(self.exponent_bits, self.mantissa_bits)(x, threshold) if self.rounds_value else x

    def grad(self, dy: Value, x: Value, threshold: Value, gradient_threshold: Value, y: Value) -> list[Value | None]:
        if self.gradient == "quantise":
            dy = RoundToFormat(self.exponent_bits, self.mantissa_bits)(dy, gradient_threshold)
        return [None if self.gradient == "stop" else dy, None, None]
