"""Random ops. Each is a pure function of its seed input, a uint32[2], and its shape."""

from __future__ import annotations

import math

import numpy as np

from ipusim.formats import half_spacing
from ipusim.op import Op
from ipusim.types import BOOL, FLOAT16, UINT32, Shape, TensorType, check
from ipusim.value import Value

SEED = TensorType((2,), UINT32)


def check_seed(seed: TensorType) -> None:
    check((seed.shape, seed.dtype) == (SEED.shape, SEED.dtype), f"A seed must be {SEED}, but got {seed}.")


def random_bits(seed: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    """Return `count` uniform uint32 words for one seed."""
    key = np.array([int(seed[0]) << 32 | int(seed[1]), salt], np.uint64)  # A list would lose the low bits.
    return np.random.Philox(key=key).random_raw(-(-count // 2)).view(np.uint32)[:count]


class DeriveSeed(Op):
    """A new seed for each `salt`, or each value of an optional second input: the first word stays, the second mixes."""

    salt: int
    exact = True
    differentiable = False

    def infer(self, seed: TensorType, *modifier: TensorType) -> TensorType:
        check_seed(seed)
        return seed

    def run(self, seed: np.ndarray, *modifier: np.ndarray) -> np.ndarray:
        word = seed[:, 1] + np.uint32((self.salt + 1) * 0x9E3779B9 % 2**32)
        for extra in modifier:
            word = _mix(word) + extra.reshape(-1).astype(UINT32)
        return np.stack(np.broadcast_arrays(seed[:, 0], _mix(word)), axis=1)


class KeepMask(Op):
    """True with probability `1 - ratio`."""

    shape: Shape
    ratio: float
    differentiable = False

    def infer(self, seed: TensorType) -> TensorType:
        check_seed(seed)
        check(0 <= self.ratio <= 1, f"The dropout ratio must lie between 0 and 1, but it is {self.ratio}.")
        return TensorType(self.shape, BOOL)

    def run_row(self, seed: np.ndarray) -> np.ndarray:
        return (random_bits(seed, math.prod(self.shape)) >= round(self.ratio * 2**32)).reshape(self.shape)


class StochasticRound(Op):
    """Round float32 up or down to float16, with the probabilities that keep its expected value."""

    salt: int
    differentiable = False

    def infer(self, x: TensorType, state: TensorType) -> TensorType:
        return x.with_dtype(FLOAT16)

    def run_row(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        flat = x.reshape(-1)
        spacing = half_spacing(flat)
        steps = flat / spacing
        below = np.floor(steps)
        noise = (random_bits(state, x.size, self.salt) >> 8) * 2.0**-24
        return ((below + (noise < steps - below)) * spacing).reshape(x.shape)


def dropout(x: Value, seed: Value, ratio: float, mask_shape: Shape | None = None) -> tuple[Value, Value]:
    """Return `x * mask / (1 - ratio)` and the mask, which broadcasts from `mask_shape` if that is given."""
    mask = KeepMask(x.shape if mask_shape is None else mask_shape, ratio)(seed)
    return x * mask.astype(x.dtype) * (1 / (1 - ratio) if ratio < 1 else 0), mask


def _mix(word: np.ndarray) -> np.ndarray:
    """A bijection of uint32 in which every input bit affects every output bit."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
