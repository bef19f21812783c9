"""The compiled kernels of a large layer norm, which finish each line while it is in the nearest cache."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.kernels import suits_lines
from ipusim.types import FLOAT32, Shape


def apply_to(x: Shape, scale: Shape, dtype: np.dtype, axes: Shape) -> bool:
    """Tell whether the norm is over the last axes, and has a scale for each of their elements and no other."""
    split = len(x) - len(axes)
    length = math.prod(x[split:])
    spans_a_line = math.prod(scale) == length and scale[-len(axes) :] == x[split:]
    return axes == tuple(range(split, len(x))) and spans_a_line and suits_lines(x, dtype, length)


def normalize(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, axes: int, epsilon: float) -> tuple[np.ndarray, ...]:
    rows, length = max(len(x), len(scale), len(bias)), scale[0].size
    y = np.empty((rows, *x.shape[1:]), FLOAT32)
    statistics = [np.empty((rows, *x.shape[1:-axes], *(1,) * axes), FLOAT32) for _ in range(2)]
    outputs = [*_lines(length, y), *_lines(1, *statistics)]
    kernels.for_each_line(_normalize, outputs, [*_lines(length, x, scale, bias), kernels.constant(epsilon)])
    return y, *statistics


def gradients(
    dy: np.ndarray, x: np.ndarray, scale: np.ndarray, mean: np.ndarray, variance: np.ndarray, epsilon: float
) -> tuple[np.ndarray, ...]:
    rows, length = max(map(len, (dy, x, scale, mean, variance))), scale[0].size
    dx, *sums = (np.empty((rows, *like.shape[1:]), FLOAT32) for like in (x, scale, scale))
    for total in sums:
        kernels.assign(total, 0)
    inputs = [*_lines(length, dy, x, scale), *_lines(1, mean, variance), kernels.constant(epsilon)]
    kernels.for_each_line(_gradients, _lines(length, dx, *sums), inputs)
    return dx, *sums


def _lines(length: int, *arrays: np.ndarray) -> list[np.ndarray]:
    return [x.reshape(len(x), -1, length) for x in arrays]


def _normalize(y: Any, mean: Any, variance: Any, x: Any, scale: Any, bias: Any, epsilon: Any) -> None:
    mean.store(x.mean())
    centred = x - mean
    variance.store((centred * centred).mean())
    y.store(centred * (1 / (variance + epsilon).sqrt()) * scale + bias)


def _gradients(dx: Any, dscale: Any, dbias: Any, *inputs: Any) -> None:
    dy, x, scale, mean, variance, epsilon = inputs
    inverse = 1 / (variance + epsilon).sqrt()
    whitened, scaled = (x - mean) * inverse, dy * scale
    dx.store((scaled - whitened * (scaled * whitened).mean() - scaled.mean()) * inverse)
    dscale.store(dscale + dy * whitened)
    dbias.store(dbias + dy)
