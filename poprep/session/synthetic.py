"""Made-up inputs, for a program that runs without data."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ipusim.program import Program
from ipusim.types import TensorType

Synthetic = Literal["zeros", "normal", "uniform"]


def synthetic_inputs(program: Program, kind: Synthetic | None) -> dict[str, np.ndarray] | None:
    """Return the values that every transfer of each input stream has, or None without a `kind`."""
    if kind is None:
        return None
    generator = np.random.default_rng(0)
    streams = (stream for stream in program.streams.values() if stream.direction == "in")
    return {stream.name: _made_up(stream.type, kind, generator)[None, None] for stream in streams}


def _made_up(type: TensorType, kind: Synthetic, generator: np.random.Generator) -> np.ndarray:
    if kind == "zeros":
        return np.zeros(type.shape, type.dtype)
    if type.dtype.kind in "iu" and type.dtype.itemsize == 1:  # Pixels or quantised numbers, evenly spread.
        values = np.linspace(*((0, 255) if type.dtype.kind == "u" else (-127, 127)), type.size).round()
        return generator.permutation(values).astype(type.dtype).reshape(type.shape)
    if type.dtype.kind in "biu":  # They are often labels or indices, and these two are always in range.
        return generator.integers(0, 2, type.shape).astype(type.dtype)
    draw = generator.standard_normal if kind == "normal" else generator.random
    return np.asarray(draw(type.shape), type.dtype)
