"""How a tensor is cut into shards: row-major order, equal lengths, zeros at the end."""

from __future__ import annotations

import math

import numpy as np


def shard_length(elements: int, shards: int) -> int:
    """Return the length of each of `shards` shards of a tensor, padding included."""
    return -(-elements // shards)


def to_shards(x: np.ndarray, shards: int) -> np.ndarray:
    """Cut each row of `x` into shards: (rows, ...) becomes (rows, shards, length)."""
    elements = math.prod(x.shape[1:])
    length = shard_length(elements, shards)
    flat = x.reshape(len(x), elements)
    if padding := shards * length - elements:
        flat = np.concatenate([flat, np.zeros((len(x), padding), x.dtype)], axis=1)
    return flat.reshape(len(x), shards, length)
