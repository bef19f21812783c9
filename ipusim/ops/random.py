"""Random ops. Each is a pure function of its seed input, a uint32[2], and its shape."""

from __future__ import annotations

import math

import numpy as np

from ipusim.formats import half_spacing
from ipusim.op import Op
from ipusim.types import BOOL, FLOAT16, FLOAT32, UINT32, Shape, TensorType, check, check_float
from ipusim.value import Value

SEED = TensorType((2,), UINT32)


def check_seed(seed: TensorType) -> None:
    check((seed.shape, seed.dtype) == (SEED.shape, SEED.dtype), f"A seed must be {SEED}, but got {seed}.")


def random_bits(seed: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    """Return `count` uniform uint32 words for one seed."""
    return _generator(seed, salt).random_raw(-(-count // 2)).view(np.uint32)[:count]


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


class ScaleKept(Op):
    """`x * scale` where the mask, which broadcasts, is true, and 0 elsewhere. It rounds once."""

    scale: float

    def infer(self, x: TensorType, mask: TensorType) -> TensorType:
        check_float(x)
        fits = mask.rank == x.rank and all(kept in (1, length) for kept, length in zip(mask.shape, x.shape))
        check(fits, f"The mask's shape {list(mask.shape)} does not broadcast to the input's, {list(x.shape)}.")
        return x

    def run(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        y = x * mask
        y *= self.scale
        return y

    def grad(self, dy: Value, x: Value, mask: Value, y: Value) -> tuple[Value, None]:
        return self(dy, mask), None


class Sample(Op, abstract=True):
    type: TensorType
    differentiable = False

    def infer(self, seed: TensorType) -> TensorType:
        check_seed(seed)
        supported = self.type.dtype in (FLOAT16, FLOAT32)
        check(supported, f"Unsupported data type requested: {self.type.dtype.name}. Use float32 or float16.")
        return self.type


class RandomNormal(Sample):
    mean: float
    deviation: float

    def run_row(self, seed: np.ndarray) -> np.ndarray:
        standard = np.random.Generator(_generator(seed)).standard_normal(self.type.shape, np.float32)
        return standard * self.deviation + self.mean


class RandomUniform(Sample):
    low: float
    high: float

    def run_row(self, seed: np.ndarray) -> np.ndarray:
        return _unit_interval(seed, self.type.size).reshape(self.type.shape) * (self.high - self.low) + self.low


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
        noise = _unit_interval(state, x.size, self.salt)
        return ((below + (noise < steps - below)) * spacing).reshape(x.shape)


def dropout(x: Value, seed: Value, ratio: float, mask_shape: Shape | None = None) -> tuple[Value, Value]:
    """Return `x * mask / (1 - ratio)` and the mask, which broadcasts from `mask_shape` if that is given."""
    shape = x.shape if mask_shape is None else (1,) * (x.rank - len(mask_shape)) + tuple(mask_shape)
    mask = KeepMask(shape, ratio)(seed)
    return ScaleKept(1 / (1 - ratio) if ratio < 1 else 0.0)(x, mask), mask


def _generator(seed: np.ndarray, salt: int = 0) -> np.random.Philox:
    key = np.array([int(seed[0]) << 32 | int(seed[1]), salt], np.uint64)  # A list would lose the low bits.
    return np.random.Philox(key=key)


def _unit_interval(seed: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    return (random_bits(seed, count, salt) >> 8).astype(FLOAT32) * 2.0**-24


def _mix(word: np.ndarray) -> np.ndarray:
    """A bijection of uint32 in which every input bit affects every output bit."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
