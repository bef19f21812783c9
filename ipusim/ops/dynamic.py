"""Slices of a fixed size, at positions known only when the program runs.

The index holds a start for each of `axes`. A slice that runs past the end of an axis continues at its beginning, and
one that starts past the end starts at 0, as in PopLibs. Llama's KV cache relies on that for its batch axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import Op
from ipusim.ops.gather import check_indices
from ipusim.ops.shape import reduced_shape, with_rows
from ipusim.types import Shape, TensorType, check, check_same_dtype
from ipusim.value import Value, full, zeros_like


class DynamicSlice(Op):
    axes: Shape
    sizes: Shape
    exact = True

    def infer(self, x: TensorType, index: TensorType) -> TensorType:
        check_indices(index)
        check(
            index.size == len(self.axes), f"Expected a start for each of the axes {list(self.axes)}, but got {index}."
        )
        return x.with_shape(window_shape(x, self.axes, self.sizes))

    def run(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        x = with_rows(x, max(len(x), len(index)))
        parts = [x[key] for key in _windows(x.shape, index, self.axes, self.sizes)]
        # Always a copy: a view would keep the next update of `x` from running in place.
        return np.concatenate(parts)

    def grad(self, dy: Value, x: Value, index: Value, y: Value) -> tuple[Value, None]:
        return DynamicUpdate(self.axes)(zeros_like(x), index, dy), None


class DynamicWrite(Op, abstract=True):
    """The first input with a slice changed by the third, whose shape gives the sizes."""

    axes: Shape
    overwrites = 0
    writes_part = True

    def infer(self, x: TensorType, index: TensorType, update: TensorType) -> TensorType:
        check_same_dtype(x, update)
        reduced_shape(x, self.axes)
        fits = update.rank == x.rank and self.reader(update.shape).infer(x, index).shape == update.shape
        check(fits, f"The update, {update}, must match {x} apart from the axes {list(self.axes)}.")
        return x

    def run(self, x: np.ndarray, index: np.ndarray, update: np.ndarray) -> np.ndarray:
        return self.run_in_place(with_rows(x, max(len(x), len(index), len(update))).copy(), index, update)

    def reader(self, shape: Shape) -> DynamicSlice:
        return DynamicSlice(self.axes, tuple(shape[axis] for axis in self.axes))

    def pieces(self, x: np.ndarray, index: np.ndarray, update: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        keys = _windows(x.shape, index, self.axes, [update.shape[axis + 1] for axis in self.axes])
        return zip(keys, [update] if len(index) == 1 else with_rows(update, len(index)))


class DynamicUpdate(DynamicWrite):
    no_overlap: bool = False
    """A promise that nothing else wrote this slice, so that the first input's gradient need not be cleared there."""
    exact = True

    def run_in_place(self, x: np.ndarray, index: np.ndarray, update: np.ndarray) -> np.ndarray:
        for key, piece in self.pieces(x, index, update):
            x[key] = piece
        return x

    def grad(self, dy: Value, x: Value, index: Value, update: Value, y: Value) -> tuple[Value, None, Value]:
        dx = dy if self.no_overlap else self(dy, index, zeros_like(update))
        return dx, None, self.reader(update.shape)(dy, index)


class DynamicAdd(DynamicWrite):
    def run_in_place(self, x: np.ndarray, index: np.ndarray, update: np.ndarray) -> np.ndarray:
        for key, piece in self.pieces(x, index, update):
            x[key] += piece
        return x

    def grad(self, dy: Value, x: Value, index: Value, update: Value, y: Value) -> tuple[Value, None, Value]:
        return dy, None, self.reader(update.shape)(dy, index)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return inputs[2].size


class SequenceSlice(Op):
    """Copy runs of entries along axis 0, of the given lengths and offsets, from a source into a destination."""

    exact = True
    overwrites = 1
    writes_part = True

    def infer(self, source: TensorType, destination: TensorType, *runs: TensorType) -> TensorType:
        check_same_dtype(source, destination)
        matching = source.rank and destination.rank and source.shape[1:] == destination.shape[1:]
        check(matching, f"The source, {source}, and the destination, {destination}, may differ only along axis 0.")
        check(len(runs) == 3 and len({x.size for x in runs}) == 1, "Expected as many lengths as offsets of each kind.")
        for indices in runs:
            check_indices(indices)
        return destination

    def run(self, source: np.ndarray, destination: np.ndarray, *runs: np.ndarray) -> np.ndarray:
        rows = max(map(len, (source, destination, *runs)))
        return self.run_in_place(source, with_rows(destination, rows).copy(), *runs)

    def run_in_place(self, source: np.ndarray, destination: np.ndarray, *runs: np.ndarray) -> np.ndarray:
        for target, origin, *numbers in zip(destination, *(with_rows(x, len(destination)) for x in (source, *runs))):
            for count, read, write in zip(*(x.ravel().tolist() for x in numbers)):
                if count and not (0 <= read <= len(origin) - count and 0 <= write <= len(target) - count):
                    raise poplar_application_runtime_error(
                        f"Cannot copy {count} entries from offset {read} of {len(origin)} to offset {write} of "
                        f"{len(target)}. Check the lengths and offsets."
                    )
                target[write : write + count] = origin[read : read + count]
        return destination


def window_shape(x: TensorType, axes: Shape, sizes: Shape) -> Shape:
    reduced_shape(x, axes)
    fits = len(sizes) == len(axes) and all(0 <= size <= x.shape[axis] for axis, size in zip(axes, sizes))
    check(fits, f"The sizes {list(sizes)} must give a length within {x} for each of the axes {list(axes)}.")
    return tuple(dict(zip(axes, sizes)).get(axis, length) for axis, length in enumerate(x.shape))


def as_window(update: Value, x: Value, axes: Shape, sizes: Shape) -> Value:
    """Give an update the shape of its slice of `x`. It may come without that shape's axes of length 1."""
    shape = window_shape(x.type, axes, sizes)
    fits = [n for n in shape if n != 1] == [n for n in update.shape if n != 1]
    check(fits, f"The slice has the shape {list(shape)}, but the update is {update.type}.")
    return update.reshape(shape)


def dynamic_zero(x: Value, index: Value, axes: Shape, sizes: Shape) -> Value:
    return DynamicUpdate(axes)(x, index, full(window_shape(x.type, axes, sizes), x.dtype, 0))


def _windows(shape: Shape, index: np.ndarray, axes: Shape, sizes: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Yield a key into an array of `shape` for each row of `index`. A single row's key spans all rows."""
    for row, starts in enumerate(index.reshape(len(index), len(axes)).tolist()):
        spans = [(0, length) for length in shape]
        if len(index) > 1:
            spans[0] = row, row + 1
        for axis, start, size in zip(axes, starts, sizes):
            spans[axis + 1] = (start, start + size) if start < shape[axis + 1] else (0, size)
        if all(start >= 0 and stop <= length for (start, stop), length in zip(spans, shape)):
            yield tuple(slice(*span) for span in spans)
        else:
            yield np.ix_(*(np.arange(*span) % length for span, length in zip(spans, shape)))
