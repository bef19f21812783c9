"""Sliding windows, which convolution and pooling share.

Their ops are channels-last, `[batch, *space, channels]`: that keeps the innermost loop long and contiguous.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ipusim.op import Op
from ipusim.ops.shape import Transpose
from ipusim.ops.slicing import UpdateSlice
from ipusim.types import Shape, TensorType, check, check_float
from ipusim.value import Value, full

AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


class Window(NamedTuple):
    """Each field has one entry per spatial axis. Tap k of window p reads `p * stride + k * dilation - before`."""

    size: Shape
    """The spatial shape of the image that the window slides over."""
    positions: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    """Padding in front; a negative one crops. The padding behind follows from `positions`."""

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations))

    @property
    def extent(self) -> Shape:
        """The size of the padded image, from the first tap to the last."""
        return tuple(max((p - 1) * s + span, 0) for p, s, span in zip(self.positions, self.strides, self.spans))

    @property
    def is_unpadded(self) -> bool:
        return self.extent == self.size and not any(self.before)

    def pad(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        """Pad or crop `[..., *size, channels]` to the extent."""
        if self.is_unpadded:
            return x
        padded = np.full((*x.shape[: -len(self.size) - 1], *self.extent, x.shape[-1]), fill, x.dtype)
        in_image, in_extent = self.overlap()
        padded[in_extent] = x[in_image]
        return padded

    def unpad(self, padded: np.ndarray) -> np.ndarray:
        """The transpose of `pad`."""
        in_image, in_extent = self.overlap()
        kept = padded[in_extent]
        if kept.shape[-len(self.size) - 1 : -1] == self.size:
            return kept
        x = np.zeros((*padded.shape[: -len(self.size) - 1], *self.size, padded.shape[-1]), padded.dtype)
        x[in_image] = kept
        return x

    def taps(self, padded: np.ndarray) -> Iterator[np.ndarray]:
        """For each tap in row-major order, the view `[..., *positions, channels]` of what it reads."""
        for tap in np.ndindex(self.kernel):
            axes = zip(tap, self.dilations, self.positions, self.strides)
            yield padded[in_space(slice(k * d, k * d + p * s, s) for k, d, p, s in axes)]

    def patches(self, padded: np.ndarray) -> np.ndarray:
        """The view `[..., *positions, *kernel, channels]` of padded images."""
        leading = padded.ndim - len(self.size) - 1
        *space, channel = padded.strides[leading:]
        steps = [step * factor for factors in (self.strides, self.dilations) for step, factor in zip(space, factors)]
        shape = (*padded.shape[:leading], *self.positions, *self.kernel, padded.shape[-1])
        return as_strided(padded, shape, (*padded.strides[:leading], *steps, channel), writeable=False)

    def overlap(self) -> tuple[tuple, tuple]:
        """Where the pixels that windows read lie in the image, and in the padded image."""
        in_image, in_extent = [], []
        for size, extent, before in zip(self.size, self.extent, self.before):
            start = max(-before, 0)
            stop = max(min(size, extent - before), start)
            in_image.append(slice(start, stop))
            in_extent.append(slice(start + before, stop + before))
        return in_space(in_image), in_space(in_extent)


class Windowed(Op, abstract=True):
    geometry: tuple[Shape, ...]
    """A `Window`. An executable file gives it back as a plain tuple."""

    @property
    def window(self) -> Window:
        return Window(*self.geometry)

    def resized(self, x: TensorType, given: Shape, result: Shape, channels: int | None = None) -> TensorType:
        """The type of `x` after its spatial shape has gone from `given` to `result`."""
        check_float(x)
        check(x.shape[1:-1] == given, f"Expected images of size {list(given)} with their channels last.")
        return x.with_shape((x.shape[0], *result, x.shape[-1] if channels is None else channels))


class Sliding(NamedTuple):
    """A window's settings as ONNX and PopXL give them. An empty one takes its default."""

    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    """The padding in front of each axis, then that behind each axis."""
    auto_pad: str = "NOTSET"
    keeps_last: bool = False
    """As in PopART, `ceil_mode` adds a last window even if it starts beyond the image. PyTorch drops that one."""

    def checked(self, kernel: Sequence[int], rank: int) -> tuple[Shape, Shape, Shape, Shape]:
        """Return the kernel, strides, dilations and pads for `rank` spatial axes."""
        check(self.auto_pad in AUTO_PADS, f"Unknown auto_pad '{self.auto_pad}'. Use one of {', '.join(AUTO_PADS)}.")
        strides, dilations = per_axis("strides", self.strides, rank), per_axis("dilations", self.dilations, rank)
        check(len(kernel), "The kernel shape is empty. Give its length along each spatial axis.")
        pads = per_side(self.pads, rank) if self.auto_pad == "NOTSET" else (0,) * 2 * rank
        return per_axis("kernel shape", kernel, rank), strides, dilations, pads

    def over(self, size: Shape, kernel: Sequence[int], ceil_mode: bool = False) -> tuple[Window, Shape]:
        """Return the window that slides over images of `size`, and the padding asked for behind each axis."""
        kernel, strides, dilations, pads = self.checked(kernel, len(size))
        axes = []
        for length, k, stride, d, before, after in zip(size, kernel, strides, dilations, pads, pads[len(size) :]):
            span = (k - 1) * d + 1
            if self.auto_pad.startswith("SAME"):
                total = max((length - 1) // stride * stride + span - length, 0)
                before = (total + (self.auto_pad == "SAME_LOWER")) // 2
                after = total - before
            count, rest = divmod(length + before + after - span, stride)
            overhangs = ceil_mode and rest > 0 and (self.keeps_last or (count + 1) * stride < length + before)
            axes.append((count + 1 + overhangs, before, after))
        positions, befores, afters = zip(*axes)
        check_output_size(positions)
        return Window(size, positions, kernel, strides, dilations, befores), afters


def in_space(slices: Iterable[slice]) -> tuple:
    """The index that applies `slices` to the spatial axes of a channels-last array."""
    return ..., *slices, slice(None)


def per_axis(name: str, values: Sequence[int], rank: int) -> Shape:
    """Check a setting that has one positive number for each spatial axis. An empty one means all 1."""
    values = tuple(map(int, values)) or (1,) * rank
    check(len(values) == rank, f"Length of {name} vector {len(values)} != number of spatial dimensions {rank}")
    check(min(values) > 0, f"Every entry of the {name} must be at least 1, but they are {list(values)}.")
    return values


def per_side(pads: Sequence[int], rank: int) -> Shape:
    """Check padding that has two numbers for each spatial axis. An empty one means none."""
    pads = tuple(map(int, pads)) or (0,) * 2 * rank
    check(
        len(pads) == 2 * rank,
        f"Padding vector (length {len(pads)}) does not have 2 values for each spatial dimension ({rank}). "
        "Give the padding in front of each axis, then that behind each axis.",
    )
    return pads


def check_output_size(size: Sequence[int]) -> None:
    """Refuse a negative output length, in PopART's words."""
    listed = " ".join(map(str, size))
    check(min(size) >= 0, f"Window parameter values combine to give invalid spatial output shape: [{listed}]")


def spatial_shape(x: Value) -> Shape:
    """Return the lengths of the spatial axes of a channels-first tensor."""
    check(x.rank > 2, f"Expected a tensor [batch, channels, *space] with at least one spatial axis, but got {x.type}.")
    return x.shape[2:]


def channels_last(x: Value) -> Value:
    """Transpose `[batch, channels, *space]` to `[batch, *space, channels]`."""
    return Transpose((0, *range(2, x.rank), 1))(x) if x.rank > 2 else x


def channels_first(x: Value) -> Value:
    """Transpose `[batch, *space, channels]` to `[batch, channels, *space]`."""
    return Transpose((0, x.rank - 1, *range(1, x.rank - 1)))(x) if x.rank > 2 else x


def spread_out(x: Value, dilations: Sequence[int] = (), pads: Sequence[int] = ()) -> Value:
    """Put zeros between and around the pixels of channels-first images: Poplar's input dilation and output padding."""
    size = spatial_shape(x)
    dilations, pads = per_axis("input dilations", dilations, len(size)), per_side(pads, len(size))
    check(min(pads) >= 0, f"Output padding cannot be negative, but it is {list(pads)}.")
    spans = [(before, before + (length - 1) * d + 1, d) for length, d, before in zip(size, dilations, pads)]
    shape = (*x.shape[:2], *(stop + after for (_, stop, _), after in zip(spans, pads[len(size) :])))
    if shape == x.shape:
        return x
    return UpdateSlice(((0, shape[0], 1), (0, shape[1], 1), *spans))(full(shape, x.dtype, 0), x)
