"""Seeds on the host."""

from __future__ import annotations

import numpy as np

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int, offset: int = 0, batches_per_step: int = 1, gradient_accumulation_factor: int = 1, replicas: int = 1
) -> np.ndarray:
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    words = np.random.default_rng(seed + offset).integers(0, MAX_UINT64, shape, np.uint64, endpoint=True)
    return np.stack([words >> 32, words], axis=-1).astype(np.uint32).squeeze()
