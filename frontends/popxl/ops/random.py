"""Random ops. Each is a function of its seed: equal seeds give equal results."""

from __future__ import annotations

from collections.abc import Iterable

from ipusim.ops import random
from popxl import dtypes
from popxl.building import apply, as_tensor
from popxl.tensor import Tensor
from popxl.tensor.spec import tensor_type

__all__ = ["create_random_seed", "dropout", "random_normal", "random_uniform", "shaped_dropout", "split_random_seed"]


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`."""
    return shaped_dropout(t, seed_tensor, t.shape, p)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """Dropout with a mask of `shape`, which broadcasts to the shape of `t`."""
    mask_shape = tuple(map(int, shape))
    return apply(lambda x, seed: random.dropout(x, seed, float(ratio), mask_shape)[0], t=t, seed_tensor=seed_tensor)


def random_normal(
    seed_tensor: Tensor, shape: Iterable[int], mean: float = 0.0, std: float = 1.0, dtype: dtypes.dtype = dtypes.float32
) -> Tensor:
    """Draw from a normal distribution. `seed_tensor` is two uint32s, and equal seeds give equal numbers."""
    return apply(random.RandomNormal(tensor_type(shape, dtype), float(mean), float(std)), seed_tensor=seed_tensor)


def random_uniform(
    seed_tensor: Tensor, shape: Iterable[int], low: float = 0.0, high: float = 1.0, dtype: dtypes.dtype = dtypes.float32
) -> Tensor:
    """Draw uniformly from `low` to `high`. `seed_tensor` is two uint32s, and equal seeds give equal numbers."""
    return apply(random.RandomUniform(tensor_type(shape, dtype), float(low), float(high)), seed_tensor=seed_tensor)


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """Derive a seed from `seed` and an integer tensor with one element."""
    return apply(random.DeriveSeed(0), seed=seed, modifier=modifier)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """Derive `n` different seeds."""
    return tuple(create_random_seed(seed, as_tensor(index, dtypes.uint32)) for index in range(n))
