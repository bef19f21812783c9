"""Random ops. They draw from the device's seed, so each replica and micro-batch gets its own numbers."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from ipusim.ops.arithmetic import Floor, Log1p, Remainder
from ipusim.ops.debugging import Abort
from ipusim.ops.elementwise import Exp, Minimum, where
from ipusim.ops.random import RandomNormal, RandomUniform, dropout
from ipusim.ops.reduction import ArgMax
from ipusim.ops.sorting import TopK
from ipusim.ops.trigonometry import Tan
from ipusim.types import BOOL, FLOAT32, INT32, Shape, TensorType, is_float
from ipusim.value import Value, full
from poptorch._aten.registry import Call, Unsupported, as_value, converts

_DISTINCT_DRAWS = 2**24


def _unit(c: Call, shape: Shape | None = None) -> Value:
    return RandomUniform(TensorType(c.shape if shape is None else shape, FLOAT32), 0.0, 1.0)(c.recorder.seed())


def _gaussian(c: Call, mean: Any, deviation: Any) -> Value:
    noise = RandomNormal(TensorType(c.shape, FLOAT32), 0.0, 1.0)(c.recorder.seed())
    return c.recorder.detached(noise * as_value(deviation, FLOAT32) + as_value(mean, FLOAT32))


def _word(c: Call) -> Value:
    """Return 32 random bits. A float32 has only 24, so they come from two draws."""
    upper, lower = (Floor()(_unit(c) * 2**16).astype(np.uint32) for _ in range(2))
    return upper * 2**16 + lower


def _integers(c: Call, low: int, high: int) -> Value:
    if low < -(2**31) or high > 2**31:
        raise Unsupported(f"from {low} to {high}, which needs more than 32 bits,")
    if high - low <= 2**16:
        return Floor()(_unit(c) * (high - low)).astype(INT32) + low
    word = _word(c)
    return (word if high - low == 2**32 else Remainder()(word, word.lift(high - low))).astype(INT32) + low


@converts("native_dropout")
def _dropout(c: Call, x: Value, ratio: float, training: bool | None) -> tuple[Value, Value]:
    return (x, full(x.shape, BOOL, True)) if training is False else dropout(x, c.recorder.seed(), ratio)


@converts("rand rand_like")
def _rand(c: Call, *args: Any, **kwargs: Any) -> Value:
    return _uniform(c, None)


@converts("uniform uniform_")
def _uniform(c: Call, x: Any, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Value:
    return RandomUniform(TensorType(c.shape, c.dtype), float(low), float(high))(c.recorder.seed())


@converts("randn randn_like")
def _randn(c: Call, *args: Any, **kwargs: Any) -> Value:
    return _gaussian(c, 0, 1)


@converts("normal")
def _normal(c: Call, mean: Any, deviation: Any = 1, *args: Any, **kwargs: Any) -> Value:
    return _gaussian(c, mean, deviation)


@converts("normal_ normal_functional")
def _normal_like(c: Call, x: Value, mean: float = 0, deviation: float = 1, generator: Any = None) -> Value:
    return _gaussian(c, mean, deviation)


@converts("log_normal log_normal_")
def _log_normal(c: Call, x: Value, mean: float = 1, deviation: float = 2, generator: Any = None) -> Value:
    return Exp()(_gaussian(c, mean, deviation))


@converts("bernoulli bernoulli_")
def _bernoulli(c: Call, x: Value, p: Any = None, generator: Any = None) -> Value:
    if p is None:
        p = x if c.name == "bernoulli" else 0.5
    return _unit(c) < as_value(p, FLOAT32)


@converts("exponential exponential_")
def _exponential(c: Call, x: Value, rate: float = 1, generator: Any = None) -> Value:
    return _positive_exponential(_unit(c)) / rate


@converts("cauchy cauchy_")
def _cauchy(c: Call, x: Value, median: float = 0, sigma: float = 1, generator: Any = None) -> Value:
    return Tan()((_unit(c) - 0.5) * math.pi) * sigma + median


@converts("geometric geometric_")
def _geometric(c: Call, x: Value, p: float, generator: Any = None) -> Value:
    return Floor()(_positive_exponential(_unit(c)) / -math.log1p(-p)) + 1


@converts("randint randint_like random random_")
def _randint(c: Call, *args: Any, **kwargs: Any) -> Value:
    bounds = [x for x in args if isinstance(x, int) or x is None]
    low, high = ([0, None, *bounds] if len(bounds) != 1 else [0, *bounds])[-2:]
    if high is None:  # As many integers as the type holds exactly.
        high = 2 ** (ml_dtypes.finfo(c.dtype).nmant + 1) + 1 if is_float(c.dtype) else _largest(c.dtype) + 1
    return _integers(c, low or 0, high)


@converts("randint_like.Tensor randint_like.Tensor_generator")
def _randint_below_tensor(c: Call, x: Value, high: Value, **kwargs: Any) -> Value:
    high = high.astype(INT32)
    Abort(f"randint_like, {c.recorder.describe_caller()}, got a `high` below 1. Make it at least 1.").apply(high < 1)
    return Remainder()(_word(c), high.astype(np.uint32)).astype(INT32)


@converts("randperm")
def _permutation(c: Call, count: int, **kwargs: Any) -> Value:
    return TopK(count, 0).apply(_unit(c))[1]


@converts("multinomial")
def _multinomial(c: Call, x: Value, count: int, replacement: bool = False, generator: Any = None) -> Value:
    """Each class waits an exponential time at its own rate, and the first to come are drawn."""
    rates = x.astype(FLOAT32)
    if not replacement:
        return TopK(count, x.rank - 1).apply(rates / _positive_exponential(_unit(c, x.shape)))[1]
    waits = _positive_exponential(_unit(c, (*x.shape[:-1], count, x.shape[-1])))
    return ArgMax(x.rank)(rates.reshape((*x.shape[:-1], 1, x.shape[-1])) / waits)


@converts("rrelu_with_noise rrelu_with_noise_")
def _random_relu(
    c: Call, x: Value, noise: Value, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, **kwargs: Any
) -> Value:
    return where(x > 0, x, x * (_uniform(c, x, low, high) if training else (low + high) / 2))


def _positive_exponential(unit: Value) -> Value:
    """Never 0, of which callers take the logarithm."""
    return -Log1p()(Minimum()(-unit, unit.lift(-0.5 / _DISTINCT_DRAWS)))


def _largest(dtype: np.dtype) -> int:
    return 1 if dtype == BOOL else int(np.iinfo(dtype).max)
