"""Giving samplers and datasets random numbers that depend on a seed alone, and leave the program's own untouched."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derived(*key: int | str) -> int:
    """Return a seed of 63 bits, which is unrelated to that of any other key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and PyTorch's generators."""
    random.seed(seed)
    np.random.seed(seed >> 31)  # PyTorch has the same algorithm, and uses the low 32 bits.
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and then put them back as they were."""
    outer = _states()
    seed_globals(seed)
    try:
        yield
    finally:
        _restore(outer)


def isolated(items: Iterator[Any], seed: int) -> Iterator[Any]:
    """Yield `items`, which see global generators of their own, starting from `seed`."""
    with seeded(seed):
        inner = _states()
    while True:
        outer = _states()
        _restore(inner)
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            inner = _states()
            _restore(outer)
        yield item


def _states() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _restore(states: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
