"""Resizing by interpolation, as ONNX defines it. Each axis is a weighted sum of gathers at fixed positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.ops.elementwise import where
from ipusim.ops.gather import Gather
from ipusim.types import FLOAT32, INT32, check
from ipusim.value import Value, constant


@dataclass(frozen=True)
class Stretch:
    """How one axis changes: from `source` entries to `count`, which is `length` rounded."""

    source: int
    count: int
    length: float
    region: tuple[float, float] = (0.0, 1.0)
    """The part of the source that `tf_crop_and_resize` covers, as fractions of it."""

    @classmethod
    def by_scale(cls, source: int, scale: float, region: tuple[float, float] = (0.0, 1.0)) -> Stretch:
        check(0 < scale < math.inf, f"Scale factors must be positive, but one is {scale}.")
        # The count is found in float32, as scales are stored: 10 entries times 0.7 make 7, not 6.
        return cls(source, int(np.float32(source) * np.float32(scale)), source * scale, region)


_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
    "pytorch": np.floor,
}
_RADII = {"linear": 1, "cubic": 2}
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class Interpolation:
    """The attributes of ONNX's Resize, and PopART's `nearest_mode="pytorch"`, which ignores `coordinates`."""

    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"
    coordinates: str = "half_pixel"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0
    antialias: bool = False
    whole_lengths: bool = False
    """Align corners with the result's last entry. Opset 11 used the unrounded length, and so does PopART."""

    def __post_init__(self) -> None:
        for name, value, known in (
            ("mode", self.mode, ("nearest", *_RADII)),
            ("nearest_mode", self.nearest_mode, tuple(_ROUNDINGS)),
            ("coordinate_transformation_mode", self.coordinates, _COORDINATES),
        ):
            check(value in known, f"Unknown {name} '{value}'. Use one of {', '.join(known)}.")

    def resize(self, x: Value, stretches: Sequence[Stretch]) -> Value:
        dtype = x.dtype
        if self.mode != "nearest":
            x = x.astype(np.promote_types(dtype, FLOAT32))
        outside = []
        for axis, stretch in enumerate(stretches):
            positions = self._positions(stretch)
            if not np.array_equal(positions, np.arange(stretch.source)):
                x = self._sample(x, axis, positions, stretch)
                outside.append(_along((positions < 0) | (positions > stretch.source - 1), axis, x))
        if self.coordinates == "tf_crop_and_resize":
            for mask in filter(np.any, outside):
                x = where(constant(mask), self.extrapolation_value, x)
        return x.astype(dtype)

    def _positions(self, stretch: Stretch) -> np.ndarray:
        """Where in the source each entry of the result lies."""
        entries, source = np.arange(stretch.count, dtype=np.float64), stretch.source
        length = stretch.count if self.whole_lengths else stretch.length
        name = "asymmetric" if (self.mode, self.nearest_mode) == ("nearest", "pytorch") else self.coordinates
        if name == "asymmetric":
            return entries * source / stretch.length
        if name == "tf_crop_and_resize":
            start, end = stretch.region
            fractions = entries / (length - 1) if length > 1 else entries + 0.5
            return (start + fractions * (end - start)) * (source - 1)
        if length <= 1 and name in ("align_corners", "pytorch_half_pixel"):
            return entries
        if name == "align_corners":
            return entries * (source - 1) / (length - 1)
        # Round positions as PyTorch and onnxruntime do, so that the weights match theirs bit for bit.
        centres = ((entries + 0.5) * source / stretch.length).astype(FLOAT32).astype(np.float64)
        if name == "half_pixel_symmetric" and stretch.count:
            centres += source / 2 * (1 - stretch.count / stretch.length)
        return centres if name == "tf_half_pixel_for_nn" else centres - 0.5

    def _sample(self, x: Value, axis: int, positions: np.ndarray, stretch: Stretch) -> Value:
        def take(indices: np.ndarray) -> Value:
            return Gather(axis)(x, constant(indices.clip(0, stretch.source - 1).astype(INT32)))

        if self.mode == "nearest" or not stretch.count:
            # In float32, so that 1 / float32(0.1) is 10, and not a little less.
            return take(_ROUNDINGS[self.nearest_mode](positions.astype(FLOAT32)))
        density = min(stretch.length / stretch.source, 1) if self.antialias else 1
        reach = math.ceil(_RADII[self.mode] / density)
        taps = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._kernel(np.abs(taps - positions) * density)
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < stretch.source)
        total = weights.sum(0)
        weights = (weights / np.where(total, total, 1)).astype(x.dtype)
        first, *others = (take(tap) * constant(_along(weight, axis, x)) for tap, weight in zip(taps, weights))
        return sum(others, first)

    def _kernel(self, distance: np.ndarray) -> np.ndarray:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a, d = self.cubic_coefficient, np.minimum(distance, 2)  # Keys' cubic convolution.
        return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


def _along(vector: np.ndarray, axis: int, x: Value) -> np.ndarray:
    return vector.reshape(len(vector), *(1,) * (x.rank - axis - 1))
