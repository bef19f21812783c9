"""Convolution kernels that need half the multiplications, by Winograd's F(4, 3) along the first spatial axis.

Six lines of input and three of filter become six terms each. Their six convolutions along the remaining axes combine
into four lines of output. Along one axis every transform is a small matrix times whole contiguous lines, which BLAS
does at the speed of a copy. The rounding error is about twice that of a direct convolution.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ipusim.ops import unfolding
from ipusim.ops.windows import Window

_OUTPUTS, _TAPS, _TERMS = 4, 3, 6
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # Closer to 1 than the usual 0, ±1, ±2, so the transforms round less.
_FEWEST_CHANNELS = 32
_FEWEST_WINDOWS = 128


def _evaluation(coefficients: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_OF_INPUT, _OF_FILTER, _OF_OUTPUT = np.linalg.inv(_evaluation(_TERMS)).T, _evaluation(_TAPS), _evaluation(_OUTPUTS)


def pays(window: Window, groups: int, batch: int, *channels: int) -> bool:
    """Tell whether the window has the right form, and enough channels and positions to repay the transforms."""
    lines = window.positions[0]
    return (
        (window.kernel[0], window.strides[0], window.dilations[0], groups) == (_TAPS, 1, 1, 1)
        and min(channels) >= _FEWEST_CHANNELS
        and -lines % _OUTPUTS <= lines // 3
        and batch * math.prod(window.positions) >= _OUTPUTS * _FEWEST_WINDOWS
    )


def correlate(x: np.ndarray, w: np.ndarray, window: Window, y: np.ndarray) -> None:
    inner = _inner_window(window)
    filters = _OF_FILTER.astype(w.dtype) @ np.ascontiguousarray(w).reshape(len(w), _TAPS, -1)
    filters = filters.reshape(len(w), _TERMS, 1, *w.shape[2:])
    products = np.empty((_TERMS, x.shape[1], *inner.positions, w.shape[-1]), x.dtype)
    for row, result in enumerate(y):
        unfolding.correlate(_terms(x[row % len(x)], window, _OF_INPUT), filters[row % len(w)], inner, 1, products)
        lines = _OF_OUTPUT.T.astype(x.dtype, order="C") @ _tile_by_tile(products)
        result[...] = lines.reshape(len(result), -1, *result.shape[2:])[:, : result.shape[1]]


def filter_gradient(x: np.ndarray, dy: np.ndarray, window: Window) -> np.ndarray:
    ones = (1,) * len(window.size)
    pointwise = Window(window.positions, window.positions, ones, ones, ones, (0,) * len(ones))
    dw = np.empty((max(len(x), len(dy)), *window.kernel, x.shape[-1], dy.shape[-1]), x.dtype)
    for row, result in enumerate(dw):
        terms = _terms(x[row % len(x)], window, _OF_INPUT), _terms(dy[row % len(dy)], pointwise, _OF_OUTPUT)
        dfilters = unfolding.filter_gradient(*terms, _inner_window(window), 1).reshape(_TERMS, -1)
        np.matmul(_OF_FILTER.T.astype(x.dtype, order="C"), dfilters, out=result.reshape(_TAPS, -1))
    return dw


def _tiled(window: Window, lines: int) -> Window:
    """The window whose first axis steps from tile to tile, and reads `lines` lines."""
    return window._replace(
        positions=(-(-window.positions[0] // _OUTPUTS), *window.positions[1:]),
        kernel=(lines, *window.kernel[1:]),
        strides=(_OUTPUTS, *window.strides[1:]),
    )


def _inner_window(window: Window) -> Window:
    """What is left to convolve in each term, which is padded already."""
    tiled = _tiled(window, 1)
    size = (tiled.positions[0], *tiled.extent[1:])
    return tiled._replace(size=size, strides=window.strides, before=(0,) * len(size))


def _terms(images: np.ndarray, window: Window, transform: np.ndarray) -> np.ndarray:
    """Transform each tile of one replica's images, into `[terms, batch, tiles, *other axes, channels]`."""
    tiled = _tiled(window, transform.shape[1])
    padded, tiles = np.ascontiguousarray(tiled.pad(images)), tiled.positions[0]
    image, line = padded[0].nbytes, padded[0, 0].nbytes
    shape = (len(padded), tiles, transform.shape[1], padded[0, 0].size)
    lines = as_strided(padded, shape, (image, _OUTPUTS * line, line, padded.itemsize), writeable=False)
    terms = np.empty((_TERMS, len(padded), tiles, *padded.shape[2:]), padded.dtype)
    np.matmul(transform.astype(padded.dtype, order="C"), lines, out=_tile_by_tile(terms))
    return terms


def _tile_by_tile(terms: np.ndarray) -> np.ndarray:
    """View terms as a matrix for each tile, `[batch, tiles, terms, line]`."""
    return terms.reshape(*terms.shape[:3], -1).transpose(1, 2, 0, 3)
