"""Random ops. Each is a pure function of its seed input, a uint32[2], and its shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.formats import Overflow
from ipusim.kernels import noise
from ipusim.op import Op
from ipusim.ops.elementwise import Elementwise, formula_of
from ipusim.types import BOOL, FLOAT16, FLOAT32, HALVES, UINT32, Shape, TensorType, check, check_float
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
        result = np.empty((len(word), 2), UINT32)
        result[:, 0], result[:, 1] = seed[:, 0], _mix(word)
        return result


class KeepMask(Op):
    """True with probability `1 - ratio`."""

    shape: Shape
    ratio: float
    differentiable = False

    def infer(self, seed: TensorType) -> TensorType:
        check_seed(seed)
        check(0 <= self.ratio <= 1, f"The dropout ratio must lie between 0 and 1, but it is {self.ratio}.")
        return TensorType(self.shape, BOOL)

    @property
    def threshold(self) -> int:
        return round(self.ratio * 2**32)

    def run(self, seed: np.ndarray) -> np.ndarray:
        return noise.kept(*noise.mask_keys(seed, self.shape), self.threshold)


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
        supported = self.type.dtype in (*HALVES, FLOAT32)
        check(supported, f"Unsupported data type requested: {self.type.dtype.name}. Use float32 or a 16-bit float.")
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
    """Round float32 up or down to `dtype`, with the probabilities that keep its expected value."""

    salt: int
    dtype: np.dtype = FLOAT16
    differentiable = False

    def infer(self, x: TensorType, state: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def run(self, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        keys = RoundingKeys(((self.salt, x.shape[1:], self.dtype),)).run(state)
        return RoundWithKeys(self.dtype, "clip").run(x, *keys)


class RoundingKeys(Op, abstract=True):
    """The first half of each `StochasticRound` that reads one state: two small tensors of keys for each."""

    roundings: tuple[tuple[int, Shape, np.dtype], ...]
    """The salt, shape and dtype of each."""
    exact = True

    def run(self, state: np.ndarray) -> list[np.ndarray]:
        seeds = (first << 32 | second for first, second in state.tolist())
        keys = [[x for rounding in self.roundings for x in noise.rounding_keys(seed, *rounding)] for seed in seeds]
        return keys[0] if len(keys) == 1 else [np.concatenate(x) for x in zip(*keys)]


class RoundWithKeys(Elementwise, abstract=True):
    """The second half of a `StochasticRound`, which can join a chain."""

    dtype: np.dtype
    overflow: Overflow
    exact = True  # It does its own rounding.

    def formula(self, x: Any, row_keys: Any, column_keys: Any) -> Any:
        return x.rounded_stochastically(row_keys ^ column_keys, self.dtype, self.overflow)

    def compute(self, *inputs: np.ndarray) -> np.ndarray:
        return kernels.evaluate(formula_of(self), *inputs)


class MaskKeys(Op, abstract=True):
    """What `ScaleKeptByKeys` needs to find the `KeepMask` of a seed by itself."""

    shape: Shape
    exact = True

    def run(self, seed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return noise.mask_keys(seed, self.shape)


class ScaleKeptByKeys(Elementwise, abstract=True):
    """`ScaleKept` with no mask in memory, so that it can join a chain."""

    threshold: int
    scale: float

    def formula(self, x: Any, row_keys: Any, column_keys: Any) -> Any:
        return x * (row_keys ^ column_keys).hashes_to_at_least(self.threshold).choose(1, 0) * self.scale

    def compute(self, x: np.ndarray, row_keys: np.ndarray, column_keys: np.ndarray) -> np.ndarray:
        return ScaleKept(self.scale).run(x, noise.kept(row_keys, column_keys, self.threshold))


def dropout(x: Value, seed: Value, ratio: float, mask_shape: Shape | None = None) -> tuple[Value, Value]:
    """Return `x * mask / (1 - ratio)` and the mask, which broadcasts from `mask_shape` if that is given."""
    shape = x.shape if mask_shape is None else (1,) * (x.rank - len(mask_shape)) + tuple(mask_shape)
    mask = KeepMask(shape, ratio)(seed)
    return ScaleKept(1 / (1 - ratio) if ratio < 1 else 0.0)(x, mask), mask


def _generator(seed: np.ndarray, salt: int = 0) -> np.random.Philox:
    # From a plain list, NumPy may convert the key to float64 and lose its low bits.
    key = np.array([int(seed[0]) << 32 | int(seed[1]), salt], np.uint64)
    return np.random.Philox(key=key)


def _unit_interval(seed: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    return (random_bits(seed, count, salt) >> 8).astype(FLOAT32) * 2.0**-24


def _mix(word: np.ndarray) -> np.ndarray:
    """A bijection of uint32 in which every input bit affects every output bit."""
    word = noise.mixed(word)
    return word ^ word >> 16
