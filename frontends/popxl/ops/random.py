"""Random ops."""

from __future__ import annotations

from ipusim.ops import random
from popxl.building import build
from popxl.tensor import Tensor


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    return Tensor(build(lambda x, seed: random.dropout(x, seed, p)[0], t._core, seed_tensor._core))


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    return tuple(Tensor(build(random.DeriveSeed(index), seed._core)) for index in range(n))
