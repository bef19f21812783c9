"""Random numbers for every element of a tensor, from far fewer keys.

A tensor is taken as a matrix. Each row and each column gets a random key, and an element's noise comes from the
exclusive or of its two keys. A compiled chain reads the keys like any broadcast input, so the noise never reaches
memory. Keys are bits, held as finite float32 values because kernels take nothing else.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache

import numpy as np

from ipusim.types import BFLOAT16, FLOAT16, FLOAT32, UINT32, Shape

MIXING = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
"""The shifts and factors of MurmurHash3's finaliser."""

_SHORTEST_ROW = 64
_FINITE = np.uint32(0xBFFFFFFF)  # Without the top bit of its exponent, no float32 is a NaN.
_GOLDEN = 0x9E3779B9
_PERIOD = 1 << 16
_WORD = (1 << 64) - 1
# With more, adding the noise to a float32 would itself round, and could move a value that the format holds exactly.
_NOISE_BITS = {FLOAT16: 12, BFLOAT16: 16}


@lru_cache(maxsize=1024)
def key_shapes(shape: Shape) -> tuple[Shape, Shape]:
    """The shapes of the row keys and of the column keys. Both broadcast to `shape`."""
    split = max([0, *(axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _SHORTEST_ROW)])
    return (*shape[:split], *(1,) * (len(shape) - split)), (*(1,) * split, *shape[split:])


def mixed(word: np.ndarray) -> np.ndarray:
    """A bijection of uint32 in which every input bit affects the upper bits of the result."""
    for shift, factor in MIXING:
        word = word ^ word >> shift
        word *= np.uint32(factor)
    return word


def mask_keys(seeds: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The keys of a dropout mask for each of `seeds`, which are uint32 pairs."""
    rows, columns = key_shapes(shape)
    count = math.prod(rows)
    words = mixed(np.arange(count + math.prod(columns), dtype=UINT32) * np.uint32(_GOLDEN) + mixed(seeds[:, 1:]))
    words = mixed(words ^ words >> 16 ^ seeds[:, :1])
    keys = ((words ^ words >> 16) & _FINITE).view(FLOAT32)
    return keys[:, :count].reshape(len(seeds), *rows), keys[:, count:].reshape(len(seeds), *columns)


def kept(row_keys: np.ndarray, column_keys: np.ndarray, threshold: int) -> np.ndarray:
    """A dropout mask, true where the hash of the two keys reaches `threshold`."""
    return mixed(row_keys.view(UINT32) ^ column_keys.view(UINT32)) >= threshold


def rounding_keys(seed: int, salt: int, shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """One replica's keys for a stochastic rounding. A row's xor a column's is uniform in [1, 2).

    They are windows on two shuffled tables, at places that depend on `seed` and `salt`.
    """
    word = (seed + (salt + 1) * 0x9E3779B97F4A7C15) & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD  # SplitMix64.
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    (rows, columns), (down, across) = _tables(dtype), key_shapes(shape)
    return _window(rows, (word >> 48) % _PERIOD, down), _window(columns, (word >> 32) % _PERIOD, across)


def _window(table: np.ndarray, start: int, shape: Shape) -> np.ndarray:
    size = math.prod(shape)
    keys = table[start : start + size] if size <= _PERIOD else np.resize(table[start : start + _PERIOD], size)
    return keys.reshape(1, *shape)


@cache
def _tables(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Each holds every level of noise equally often, and is written out twice, so that a window need not wrap."""
    bits = _NOISE_BITS[dtype]
    orders = np.argsort(np.random.Philox(key=0).random_raw((2, _PERIOD)), kind="stable").astype(UINT32)
    levels = np.tile(orders % (1 << bits) << 23 - bits, 2)
    levels[0] |= np.float32(1 + 2.0 ** -(bits + 1)).view(UINT32)  # The middle of each level, so that there is no bias.
    levels.flags.writeable = False
    return levels[0].view(FLOAT32), levels[1].view(FLOAT32)
