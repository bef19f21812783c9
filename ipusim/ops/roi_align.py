"""Average pooling of regions of interest, sampled bilinearly. Images are channels-first.

Sampling is separable, so a region's result is `vertical @ image @ horizontal.T`, for two small matrices of weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import Op
from ipusim.types import Shape, TensorType, check, check_float
from ipusim.value import Value

_MOST_SAMPLES = 2**16


class _RoiSampling(Op, abstract=True):
    size: Shape
    scale: float = 1
    samples: int = 0
    """Along each axis of an output cell. 0 takes about one for each pixel."""
    half_pixel: bool = False

    def _regions(self, rois: np.ndarray, images: np.ndarray, shape: Shape) -> Iterator[tuple]:
        """For each region, the index of the pixels that it reads, and its vertical and horizontal weights."""
        corners = rois * self.scale - 0.5 * self.half_pixel
        for image, (left, top, right, bottom) in zip(images.tolist(), corners.tolist()):
            if not 0 <= image < shape[0]:
                raise poplar_application_runtime_error(f"A region names image {image} of a batch of {shape[0]}.")
            rows, vertical = self._weights(top, bottom, self.size[0], shape[2])
            columns, horizontal = self._weights(left, right, self.size[1], shape[3])
            yield (image, slice(None), rows, columns), vertical, horizontal

    def _weights(self, start: float, stop: float, cells: int, length: int) -> tuple[slice, np.ndarray]:
        cell = (stop - start if self.half_pixel else max(stop - start, 1)) / cells
        if not abs(cell) < _MOST_SAMPLES:
            raise poplar_application_runtime_error(
                f"A region runs from {start} to {stop}, on an axis of {length} pixels."
            )
        samples = self.samples or max(math.ceil(cell), 0)
        points = start + (np.arange(cells)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)) * cell
        inside, points = (points >= -1) & (points <= length), np.clip(points, 0, length - 1)
        pixels = slice(math.floor(points.min(initial=length - 1)), math.ceil(points.max(initial=0)) + 1)
        nearness = np.maximum(1 - np.abs(points[..., None] - np.arange(length)[pixels]), 0)
        return pixels, (nearness * inside[..., None]).sum(1) / max(samples, 1)


class RoiAlign(_RoiSampling):
    """Each region is `(left, top, right, bottom)` and the index of its image. Only the images get a gradient."""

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
        y = np.empty((len(rois), x.shape[1], *self.size), x.dtype)
        for result, (pixels, vertical, horizontal) in zip(y, self._regions(rois, images, x.shape)):
            result[...] = vertical @ x[pixels] @ horizontal.T
        return y

    def grad(self, dy: Value, x: Value, rois: Value, images: Value, y: Value) -> tuple[Value | None, ...]:
        return RoiAlignGrad(*astuple(self))(dy, x, rois, images), None, None


class RoiAlignGrad(_RoiSampling):
    def infer(self, dy: TensorType, x: TensorType, rois: TensorType, images: TensorType) -> TensorType:
        return x

    def run_row(self, dy: np.ndarray, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> np.ndarray:
        dx = np.zeros_like(x)
        for gradient, (pixels, vertical, horizontal) in zip(dy, self._regions(rois, images, x.shape)):
            dx[pixels] += vertical.T @ gradient @ horizontal
        return dx
