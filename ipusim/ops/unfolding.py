"""Convolution kernels that unfold windows into the rows of a matrix, and multiply it with BLAS.

They unfold a piece at a time, so that it stays in cache. How a replica is cut into pieces depends on its shapes
alone, so neither its neighbours nor the number of threads changes its bits. No array here is empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ipusim.ops.shape import with_rows
from ipusim.ops.windows import Window
from ipusim.pool import map_shares

T = TypeVar("T")
Piece = tuple[slice, slice]
"""Some images, and a range of window positions along their first spatial axis."""

_PIECE_ELEMENTS = 2**17
_FEWEST_WINDOWS = 512  # BLAS repacks the filters in every call, which a shorter matrix would not repay.
_PIECES_PER_SUM = 4
_MOST_SUMS = 8
_THREADED_PRODUCTS = 2**23


def correlate(x: np.ndarray, w: np.ndarray, window: Window, groups: int, y: np.ndarray) -> None:
    """Fill `y`, which may be a strided view."""
    padded = with_rows(window.pad(x), len(y))
    if groups == x.shape[-1] == w.shape[-1] > 1:  # One channel a group makes matrices too thin for BLAS.
        y.fill(0)
        for tap, weight in zip(window.taps(padded), w.reshape(len(w), -1, groups).swapaxes(0, 1)):
            y += tap * weight.reshape(len(w), *(1,) * (y.ndim - 2), groups)
        return
    filters = np.ascontiguousarray(w.reshape(len(w), -1, groups, w.shape[-1] // groups).swapaxes(1, 2))
    patches = list(map(window.patches, padded))

    def multiply(row: int, piece: Piece) -> None:
        unfolded, result = _unfold(patches[row][piece], len(window.size), groups), y[row][piece]
        if groups == 1 and result.flags.c_contiguous:
            np.matmul(unfolded, filters[row % len(w)], out=_by_group(result, 1))
        else:
            result[...] = np.matmul(unfolded, filters[row % len(w)]).swapaxes(0, 1).reshape(result.shape)

    _for_each(multiply, len(y), _pieces(x.shape[1], window, x.shape[-1]), y.size * filters.shape[-2])


def filter_gradient(x: np.ndarray, dy: np.ndarray, window: Window, groups: int) -> np.ndarray:
    rows, shape = max(len(x), len(dy)), (*window.kernel, x.shape[-1] // groups, dy.shape[-1])
    padded, dy = with_rows(window.pad(x), rows), with_rows(dy, rows)
    if groups == x.shape[-1] == dy.shape[-1] > 1:
        sums = [(tap * dy).reshape(rows, -1, groups).sum(1) for tap in window.taps(padded)]
        return np.stack(sums, 1).reshape(rows, *shape)
    pieces = _pieces(x.shape[1], window, x.shape[-1])
    count = min(-(-len(pieces) // _PIECES_PER_SUM), _MOST_SUMS)  # Separate sums, for separate threads.
    totals = [np.empty((rows, groups, math.prod(shape[:-1]), shape[-1] // groups), x.dtype) for _ in range(count)]

    def add_up(row: int, index: int) -> None:
        patches, total = window.patches(padded[row]), totals[index][row]
        for number, piece in enumerate(pieces[index::count]):
            factors = _unfold(patches[piece], len(window.size), groups).mT, _by_group(dy[row][piece], groups)
            if number:
                total += np.matmul(*factors)
            else:
                np.matmul(*factors, out=total)

    _for_each(add_up, rows, range(count), dy.size * math.prod(shape[:-1]))
    for other in totals[1:]:
        totals[0] += other
    return totals[0].swapaxes(1, 2).reshape(rows, *shape)


def _pieces(batch: int, window: Window, channels: int) -> list[Piece]:
    windows = max(_PIECE_ELEMENTS // (math.prod(window.kernel) * channels), _FEWEST_WINDOWS)
    if images := windows // math.prod(window.positions):
        return [(slice(first, first + images), slice(None)) for first in range(0, batch, images)]
    lines = max(windows // math.prod(window.positions[1:]), 1)
    bands = [slice(first, first + lines) for first in range(0, window.positions[0], lines)]
    return [(slice(image, image + 1), band) for image in range(batch) for band in bands]


def _unfold(patches: np.ndarray, rank: int, groups: int) -> np.ndarray:
    """Copy patches into one matrix per group, with a row for each window."""
    grouped = patches.reshape(*patches.shape[:-1], groups, -1)
    grouped = grouped.transpose(-2, *range(patches.ndim - 1), -1)
    return grouped.copy().reshape(groups, math.prod(patches.shape[: rank + 1]), -1)


def _by_group(y: np.ndarray, groups: int) -> np.ndarray:
    return np.ascontiguousarray(y.reshape(-1, groups, y.shape[-1] // groups).swapaxes(0, 1))


def _for_each(work: Callable[[int, T], None], rows: int, parts: Sequence[T], products: int) -> None:
    """Call `work(row, part)` on every pair, on several threads if there are enough products to repay waking them."""

    def run(tasks: Sequence[tuple[int, T]]) -> None:
        for task in tasks:
            work(*task)

    tasks = [(row, part) for row in range(rows) for part in parts]
    if products < _THREADED_PRODUCTS:
        run(tasks)
    else:
        map_shares(run, tasks)
