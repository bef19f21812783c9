"""Pooling of regions of interest, sampled bilinearly. Images are channels-first.

Sampling is separable: along each axis, an output cell has some taps, and each tap is a pixel and its weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import Op
from ipusim.types import Shape, TensorType, check, check_float
from ipusim.value import Value

_MOST_SAMPLES = 2**16


class _Taps(NamedTuple):
    """Pixels and their weights, each `[cells, 2 * samples]`, because a sample lies between two pixels."""

    pixels: np.ndarray
    weights: np.ndarray

    def averaging(self) -> tuple[slice, np.ndarray]:
        """The range of pixels that is read, and the matrix that takes it to the mean of each cell's samples."""
        cells, taps = self.pixels.shape
        first, last = self.pixels.min(), self.pixels.max()
        matrix = np.zeros((cells, last + 1 - first))
        np.add.at(matrix, (np.arange(cells)[:, None], self.pixels - first), self.weights)
        return slice(first, last + 1), matrix / (taps // 2)


class _RoiSampling(Op, abstract=True):
    size: Shape
    scale: float = 1
    samples: int = 0
    """Along each axis of an output cell. 0 takes about one for each pixel."""
    half_pixel: bool = False

    def _regions(self, rois: np.ndarray, images: np.ndarray, shape: Shape) -> Iterator[tuple[int, int, _Taps, _Taps]]:
        """The number, image, and vertical and horizontal taps of each region that has samples. The others give 0."""
        corners = rois * self.scale - 0.5 * self.half_pixel
        for number, (image, (left, top, right, bottom)) in enumerate(zip(images.tolist(), corners.tolist())):
            if not 0 <= image < shape[0]:
                raise poplar_application_runtime_error(f"A region names image {image} of a batch of {shape[0]}.")
            vertical = self._taps(top, bottom, self.size[0], shape[2])
            horizontal = self._taps(left, right, self.size[1], shape[3])
            if vertical.pixels.size and horizontal.pixels.size and all(shape):
                yield number, image, vertical, horizontal

    def _taps(self, start: float, stop: float, cells: int, length: int) -> _Taps:
        cell = (stop - start if self.half_pixel else max(stop - start, 1)) / cells
        if not abs(cell) < _MOST_SAMPLES:
            raise poplar_application_runtime_error(
                f"A region runs from {start} to {stop}, on an axis of {length} pixels."
            )
        samples = self.samples or max(math.ceil(cell), 0)
        points = start + (np.arange(cells)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)) * cell
        inside, points = (points >= -1) & (points <= length), np.clip(points, 0, length - 1)
        fraction, before = np.modf(points)
        pixels = np.hstack([before, np.minimum(before + 1, length - 1)]).astype(np.intp)
        return _Taps(pixels, np.hstack([(1 - fraction) * inside, fraction * inside]))


class RoiAlign(_RoiSampling):
    """The mean of each cell's samples. Only the images get a gradient.

    Each region is `(left, top, right, bottom)` and the index of its image.
    """

    def infer(self, x: TensorType, rois: TensorType, images: TensorType) -> TensorType:
        check_float(x)
        check_float(rois)
        check(x.rank == 4, "The input must have shape [batch, channels, height, width].")
        check(rois.rank == 2 and rois.shape[1] == 4, "The regions must have shape [count, 4].")
        check(
            images.shape == rois.shape[:1] and images.dtype.kind in "iu", "Expected an integer index for each region."
        )
        check(
            len(self.size) == 2 and min(self.size) > 0, f"The output size, {self.size}, must be two positive numbers."
        )
        check(self.samples >= 0, f"The sampling ratio is {self.samples}. Use a positive one, or 0 to adapt it.")
        return x.with_shape((rois.shape[0], x.shape[1], *self.size))

    def run_row(self, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> np.ndarray:
        y = np.zeros((len(rois), x.shape[1], *self.size), x.dtype)
        for number, image, *taps in self._regions(rois, images, x.shape):
            (rows, vertical), (columns, horizontal) = map(_Taps.averaging, taps)
            y[number] = vertical @ x[image, :, rows, columns] @ horizontal.T
        return y

    def grad(self, dy: Value, x: Value, rois: Value, images: Value, y: Value) -> tuple[Value | None, ...]:
        return RoiAlignGrad(*astuple(self))(dy, x, rois, images), None, None


class RoiAlignGrad(_RoiSampling):
    def infer(self, dy: TensorType, x: TensorType, rois: TensorType, images: TensorType) -> TensorType:
        return x

    def run_row(self, dy: np.ndarray, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> np.ndarray:
        dx = np.zeros_like(x)
        for number, image, *taps in self._regions(rois, images, x.shape):
            (rows, vertical), (columns, horizontal) = map(_Taps.averaging, taps)
            dx[image, :, rows, columns] += vertical.T @ dy[number] @ horizontal
        return dx


class RoiAlignMax(RoiAlign):
    """As ONNX computes it: the largest weighted pixel of any sample, rather than the largest interpolated sample."""

    def run_row(self, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> np.ndarray:
        y = np.zeros((len(rois), x.shape[1], *self.size), x.dtype)
        for number, image, *taps in self._regions(rois, images, x.shape):
            rows, columns, weights = _crossed(*taps)
            y[number] = (x[image][:, rows, columns] * weights).max(-1)
        return y

    def grad(self, dy: Value, x: Value, rois: Value, images: Value, y: Value) -> tuple[Value | None, ...]:
        return RoiAlignMaxGrad(*astuple(self))(dy, x, rois, images), None, None


class RoiAlignMaxGrad(RoiAlignGrad):
    def run_row(self, dy: np.ndarray, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> np.ndarray:
        dx, (channels, lines, cells) = np.zeros_like(x), np.indices(dy.shape[1:])
        for number, image, *taps in self._regions(rois, images, x.shape):
            rows, columns, weights = _crossed(*taps)
            winners = (lines, cells, (x[image][:, rows, columns] * weights).argmax(-1))
            np.add.at(dx[image], (channels, rows[winners], columns[winners]), dy[number] * weights[winners])
        return dx


def _crossed(vertical: _Taps, horizontal: _Taps) -> list[np.ndarray]:
    """The row, column and weight of every pair of taps, each as `[height, width, pairs]`."""
    rows, columns = vertical.pixels[:, None, :, None], horizontal.pixels[:, None]
    weights = vertical.weights[:, None, :, None] * horizontal.weights[:, None]
    return [x.reshape(*weights.shape[:2], -1) for x in np.broadcast_arrays(rows, columns, weights)]
