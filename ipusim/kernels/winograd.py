"""Convolution kernels that need half the multiplications, by Winograd's F(4, 3) along the first spatial axis.

Six lines of input and three of filter become six terms each. Their six convolutions along the remaining axes combine
into four lines of output. Along one axis every transform is a small matrix times runs of contiguous channels, which
goes at the speed of a copy. The rounding error is about twice that of a direct convolution.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ipusim.kernels import constant, unfolding
from ipusim.kernels.contraction import contract, copy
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
    inner, compiled = _inner_window(window), _is_compiled(x)
    filters = np.empty((len(w), _TERMS, 1, *w.shape[2:]), w.dtype)
    _transform(_OF_FILTER, w, 1, filters[:, :, 0], 1)
    products = np.empty((len(y), _TERMS, x.shape[1], *inner.positions, w.shape[-1]), x.dtype)
    unfolding.correlate_groups(_terms(x, window, _OF_INPUT), filters, products, inner, compiled)
    lines = inner.positions[0] * _OUTPUTS
    whole = y if lines == y.shape[2] else np.empty((*y.shape[:2], lines, *y.shape[3:]), y.dtype)
    _transform(_OF_OUTPUT.T, products, 1, _tile_by_tile(whole, _OUTPUTS), 3)
    if whole is not y:
        copy(y, whole[:, :, : y.shape[2]], compiled)


def filter_gradient(x: np.ndarray, dy: np.ndarray, window: Window) -> np.ndarray:
    ones = (1,) * len(window.size)
    pointwise = Window(window.positions, window.positions, ones, ones, ones, (0,) * len(ones))
    dw = np.empty((max(len(x), len(dy)), *window.kernel, x.shape[-1], dy.shape[-1]), x.dtype)
    dfilters = np.empty((len(dw), _TERMS, 1, *dw.shape[2:]), x.dtype)
    terms = _terms(x, window, _OF_INPUT), _terms(dy, pointwise, _OF_OUTPUT)
    unfolding.filter_gradient_of_groups(*terms, dfilters, _inner_window(window), _is_compiled(x))
    _transform(_OF_FILTER.T, dfilters[:, :, 0], 1, dw, 1)
    return dw


def _is_compiled(x: np.ndarray) -> bool:
    """Whatever repays the transforms also repays compiling."""
    return x.dtype == np.float32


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
    """Transform each tile of the images, into `[rows, terms, batch, tiles, *other axes, channels]`."""
    padded = unfolding.pad(images, _tiled(window, transform.shape[1]), _is_compiled(images))
    tiles = _tile_by_tile(padded, transform.shape[1])
    terms = np.empty((len(tiles), _TERMS, *tiles.shape[1:3], *tiles.shape[4:]), tiles.dtype)
    _transform(transform, tiles, 3, terms, 1)
    return terms


def _tile_by_tile(images: np.ndarray, lines: int) -> np.ndarray:
    """View images as `[rows, batch, tiles, lines, *other axes, channels]`. Tiles of input overlap."""
    shape = (*images.shape[:2], (images.shape[2] - lines) // _OUTPUTS + 1, lines, *images.shape[3:])
    return as_strided(images, shape, (*images.strides[:2], _OUTPUTS * images.strides[2], *images.strides[2:]))


def _transform(matrix: np.ndarray, source: np.ndarray, source_axis: int, target: np.ndarray, target_axis: int) -> None:
    """Multiply one axis of `source` by the matrix, into one of `target`. Their other axes correspond in order."""
    a = constant(matrix) if _is_compiled(source) else matrix.astype(source.dtype)
    a = a.reshape(*(1,) * (source.ndim - 2), *matrix.shape)
    b, out = np.moveaxis(source, source_axis, -2), np.moveaxis(target, target_axis, -2)
    contract(a, b, out, source.ndim - 3, 1, _is_compiled(source))
