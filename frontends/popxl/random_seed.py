"""Seeds on the host."""

from __future__ import annotations

import numpy as np

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int, offset: int = 0, batches_per_step: int = 1, gradient_accumulation_factor: int = 1, replicas: int = 1
) -> np.ndarray:
    """Draw seeds of shape (batches, accumulation, replicas, 2), without the axes of length 1."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    if min(shape) < 1:
        raise ValueError(f"The batches per step, accumulation factor and replicas must be positive, but got {shape}.")
    words = np.random.default_rng(seed + offset).integers(0, MAX_UINT64, shape, np.uint64, endpoint=True)
    return np.stack([words >> 32, words], axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """Return the high word, then the low word."""
    if not 0 <= num <= MAX_UINT64:
        raise ValueError(f"Expected a number from 0 to 2**64 - 1, but got {num}.")
    return divmod(int(num), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    """Join a high word and a low word."""
    if not all(0 <= word < 2**32 for word in (a, b)):
        raise ValueError(f"Expected two numbers from 0 to 2**32 - 1, but got {a} and {b}.")
    return int(a) << 32 | int(b)
