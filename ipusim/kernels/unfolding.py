"""Convolution kernels that see each window as a row of a matrix. No array here is empty.

The compiled product reads those rows where they lie in the image. NumPy needs a copy of them.
"""

from __future__ import annotations

import numpy as np

from ipusim import kernels
from ipusim.kernels.contraction import contract, copy
from ipusim.ops.shape import with_rows
from ipusim.ops.windows import Window


def correlate(x: np.ndarray, w: np.ndarray, window: Window, groups: int, y: np.ndarray, compiled: bool = False) -> None:
    """Fill `y`, which may be a strided view."""
    padded = pad(x, window, compiled)
    if is_depthwise(groups, x.shape[-1], w.shape[-1]) and compiled:
        filters = w[..., 0, :][(slice(None), *(None,) * (y.ndim - 2))]
        kernels.multiply_lanes(window.patches(padded), filters, y, len(window.size))
    elif is_depthwise(groups, x.shape[-1], w.shape[-1]):
        y.fill(0)
        for tap, weight in zip(window.taps(padded), w.reshape(len(w), -1, groups).swapaxes(0, 1)):
            y += tap * weight.reshape(len(w), *(1,) * (y.ndim - 2), groups)
    else:
        correlate_groups(_by_group(padded, groups), _by_group(w, groups), _by_group(y, groups), window, compiled)


def filter_gradient(x: np.ndarray, dy: np.ndarray, window: Window, groups: int, compiled: bool = False) -> np.ndarray:
    rows, shape = max(len(x), len(dy)), (*window.kernel, x.shape[-1] // groups, dy.shape[-1])
    padded = pad(x, window, compiled)
    dw, rank = np.empty((rows, *shape), x.dtype), len(window.size)
    if not is_depthwise(groups, x.shape[-1], dy.shape[-1]):
        images, gradients, filters = (_by_group(array, groups) for array in (padded, dy, dw))
        filter_gradient_of_groups(images, gradients, filters, window, compiled)
    elif compiled:
        by_tap = np.moveaxis(window.patches(padded), range(rank + 2, 2 * rank + 2), range(1, rank + 1))
        kernels.multiply_lanes(by_tap, dy[(slice(None), *(None,) * rank)], dw[..., 0, :], rank + 1)
    else:
        sums = [(tap * dy).reshape(rows, -1, groups).sum(1) for tap in window.taps(with_rows(padded, rows))]
        dw[...] = np.stack(sums, 1).reshape(dw.shape)
    return dw


def is_depthwise(groups: int, inputs: int, outputs: int) -> bool:
    """With one channel a group, a matrix product would use one lane of each vector."""
    return groups == inputs == outputs > 1


def correlate_groups(padded: np.ndarray, w: np.ndarray, y: np.ndarray, window: Window, compiled: bool) -> None:
    """Each array starts with the axes `[rows, groups]`."""
    contract(window.patches(padded), w, y, 1, len(window.size) + 1, compiled)


def filter_gradient_of_groups(
    padded: np.ndarray, dy: np.ndarray, dw: np.ndarray, window: Window, compiled: bool
) -> None:
    """Each array starts with the axes `[rows, groups]`."""
    patches, terms = window.patches(padded), len(window.size) + 1
    by_tap = patches.transpose(0, 1, *range(2 + terms, patches.ndim), *range(2, 2 + terms))
    contract(by_tap, dy, dw, 1, terms, compiled)


def pad(x: np.ndarray, window: Window, compiled: bool) -> np.ndarray:
    """`window.pad`, writing each pixel once."""
    if not compiled or window.is_unpadded:
        return window.pad(x)
    padded = np.empty((*x.shape[:2], *window.extent, x.shape[-1]), x.dtype)
    in_image, in_extent = window.overlap()
    rest = padded
    for axis, kept in enumerate(in_extent[1:-1], start=2):
        before, rest, after = np.split(rest, [kept.start, kept.stop], axis)
        copy(before, 0, compiled)
        copy(after, 0, compiled)
    copy(rest, x[in_image], compiled)
    return padded


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    """View `[rows, ..., channels]` as `[rows, groups, ..., channels / groups]`."""
    return x.reshape(*x.shape[:-1], groups, -1).transpose(0, x.ndim - 1, *range(1, x.ndim - 1), x.ndim)
