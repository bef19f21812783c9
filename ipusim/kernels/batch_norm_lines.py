"""The compiled forms of batch norm, whose lines each hold one element of every channel."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.kernels import suits_lines
from ipusim.kernels.summing import sum_of_lines
from ipusim.types import Shape


def apply_to(x: Shape, scale: Shape, dtype: np.dtype, axes: Shape) -> bool:
    """Tell whether the norm is over all axes but the last, and has a scale for each element of that."""
    return axes == tuple(range(len(x) - 1)) != () and scale == x[-1:] and suits_lines(x, dtype, x[-1])


def normalize(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, axes: int, epsilon: float) -> tuple[np.ndarray, ...]:
    lines, scale, bias = _lines(x, scale, bias)
    count = kernels.constant(lines.shape[1])
    mean = kernels.evaluate(_quotient, sum_of_lines(lines), count)
    variance = kernels.evaluate(_quotient, sum_of_lines(lines, mean, formula=_add_square), count)
    factor = kernels.evaluate(_whitening, scale, variance, kernels.constant(epsilon))
    y = kernels.evaluate(_normalized, lines, mean, factor, bias)
    return y.reshape(len(y), *x.shape[1:]), *(s.reshape(len(s), *(1,) * axes, -1) for s in (mean, variance))


def gradients(
    dy: np.ndarray, x: np.ndarray, scale: np.ndarray, mean: np.ndarray, variance: np.ndarray, epsilon: float
) -> tuple[np.ndarray, ...]:
    shape, (dy, x, scale, mean, variance) = x.shape[1:], _lines(dy, x, scale, mean, variance)
    count, small = kernels.constant(x.shape[1]), kernels.constant(epsilon)
    dbias = sum_of_lines(dy)
    dscale = kernels.evaluate(_whitening, sum_of_lines(dy, x, mean, formula=_add_product), variance, small)
    slope = kernels.evaluate(_whitening, kernels.evaluate(_quotient, dscale, count), variance, small)
    offset, factor = kernels.evaluate(_quotient, dbias, count), kernels.evaluate(_whitening, scale, variance, small)
    dx = kernels.evaluate(_input_gradient, dy, x, mean, slope, offset, factor)
    return dx.reshape(len(dx), *shape), dscale[:, 0], dbias[:, 0]


def _lines(*arrays: np.ndarray) -> list[np.ndarray]:
    return [x.reshape(len(x), -1, x.shape[-1]) for x in arrays]


def _quotient(x: Any, count: Any) -> Any:
    return x / count


def _whitening(x: Any, variance: Any, epsilon: Any) -> Any:
    return x / (variance + epsilon).sqrt()


def _normalized(x: Any, mean: Any, factor: Any, bias: Any) -> Any:
    return (x - mean) * factor + bias


def _input_gradient(dy: Any, x: Any, mean: Any, slope: Any, offset: Any, factor: Any) -> Any:
    return (dy - (x - mean) * slope - offset) * factor


def _add_square(total: Any, x: Any, mean: Any) -> None:
    total.store(total + (centred := x - mean) * centred)


def _add_product(total: Any, dy: Any, x: Any, mean: Any) -> None:
    total.store(total + dy * (x - mean))
