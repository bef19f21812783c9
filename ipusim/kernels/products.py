"""Matrix products of strided views, whose rows and terms may each span several axes.

BLAS takes only two strides for an operand, and a row's bits depend on how many rows are in the call. This kernel reads
any view in place, and always gives the same bits. So replicas that share `b` become one product, which threads can cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ipusim.kernels import few_rows
from ipusim.kernels.axes import Axis, merged, offsets, steps_of
from ipusim.kernels.calls import KernelCall, Shares, threads_for
from ipusim.kernels.copies import copied
from ipusim.kernels.tiles import BAND, LANES, Extent, Tile, kernel
from ipusim.types import Shape

_THREADED_PRODUCTS = 1 << 23
_PRODUCTS_PER_READ = 8  # Reading a float of `b` from memory takes as long as this many multiplications.
_STREAMED_FLOATS = 1 << 16
_PACKED_TILES = 4  # A transposed `a` is packed if the result is this many tiles high and wide.
# For each width in vectors, the rows of a tile. There are 32 registers with AVX-512, and otherwise at least 16.
_HEIGHTS = {4: 4, 2: 8, 1: 8} if LANES == 16 else {2: 6, 1: 8}
_PANEL = max(_HEIGHTS) * LANES


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, terms: int = 1) -> np.ndarray:
    """Set `out[..., j]` to the sum of `a[..., *k] * b[..., *k, j]` over the `terms` axes of k, and return it.

    The leading axes are as many in all three, and broadcast. The arrays are float32, and none is empty. The last axis
    of `out` is contiguous. So is that of `b`, or else its only axis of terms.
    """
    threads = threads_for(out.size * math.prod(a.shape[-terms:]) + _PRODUCTS_PER_READ * b.size, _THREADED_PRODUCTS)
    _plan(a.shape, a.strides, b.shape, b.strides, out.shape, out.strides, threads).run(out, a, b)
    return out


def multiplier(b: np.ndarray) -> Callable[[np.ndarray, np.ndarray], object]:
    """For many small products with one `b`, `[rows, k, n]`: return the function of `a` and `out`, `[rows, lines, ...]`.

    It packs `b` once, which would otherwise cost as much as each product.
    """
    rows, k, n = b.shape
    if n % _PANEL:
        b = copied(b)
        return lambda a, out: multiply(a, b[:, None], out)
    panels = copied(b.reshape(rows, k, -1, _PANEL).swapaxes(1, 2))[:, None]
    return lambda a, out: multiply(a[:, :, None], panels, out.reshape(*out.shape[:2], -1, _PANEL))


@lru_cache(maxsize=1024)
def _plan(a: Shape, a_steps: Shape, b: Shape, b_steps: Shape, out: Shape, out_steps: Shape, threads: int) -> Shares:
    a_steps, b_steps, out_steps = steps_of(a, a_steps), steps_of(b, b_steps), steps_of(out, out_steps)
    *leading, columns = out
    is_transposed = b_steps[-1] not in (0, 1)
    assert out_steps[-1] in (0, 1) and not (is_transposed and (len(b) > len(out) + 1 or b_steps[-2] not in (0, 1)))
    axes = [Axis(length, strides) for length, strides in zip(leading, zip(out_steps, a_steps, b_steps))]
    terms = [Axis(length, strides) for length, strides in zip(a, zip(a_steps, b_steps))][len(leading) :]
    batches, rows = [axis for axis in axes if axis.strides[2]], [axis for axis in axes if not axis.strides[2]]
    # With enough rows already, treat outer axes as batches, so that the table of row offsets stays short.
    while math.prod(axis.length for axis in rows[1:]) >= BAND:
        batches.append(rows.pop(0))

    rows = merged(rows) or [Axis(1, (0, 0, 0))]
    vectors = min(_HEIGHTS, key=lambda n: -(-columns // (n * LANES)) * (n + 0.25))  # Wider tiles load less.
    height, width, line = _HEIGHTS[vectors], vectors * LANES, rows[-1]
    adjacent_rows = line.strides[1] == 1 and line.length >= _PACKED_TILES * height and columns >= _PACKED_TILES * width
    row_count = math.prod(axis.length for axis in rows)
    is_streamed = row_count <= few_rows.MOST_ROWS and columns * math.prod(x.length for x in terms) >= _STREAMED_FLOATS
    height = row_count if is_streamed else height
    is_panel = (columns, [x.strides[1] for x in terms]) == (width, [width]) and not is_transposed
    tile = Tile(height, vectors, columns % width > 0, is_transposed, adjacent_rows, is_panel)
    # Packed rows are read as one vector, so a tile must not span two lines of them.
    batch_table, lines = (
        offsets(batches, 3),
        offsets(rows, 3).reshape((-1, line.length, 3) if adjacent_rows else (1, -1, 3)),
    )
    row_table = np.pad(lines, ((0, 0), (0, -lines.shape[1] % height), (0, 0)), "edge").reshape(-1, 3)[:, :2]
    a_terms, b_terms = offsets(terms, 2).T.copy()
    term_fields = a_terms, b_terms, len(a_terms)
    calls = []
    for some_batches, some_rows, span in _shares((len(batch_table), len(row_table), columns), tile, threads):
        starts, places = batch_table[some_batches], row_table[some_rows]
        extent = Extent(starts, len(starts), places, len(places), *term_fields, span.start, span.stop, b_steps[-1])
        calls.append(KernelCall(few_rows.kernel(height, is_transposed) if is_streamed else kernel(tile), *extent))
    return Shares(calls, outputs=1, inputs=2)


def _shares(lengths: Shape, tile: Tile, threads: int) -> list[tuple[slice, ...]]:
    """Cut the batches, the rows or the columns: whichever leaves the least to the busiest thread."""
    cuts = [list(Axis(length, ()).parts(threads, unit)) for length, unit in zip(lengths, (1, tile.height, tile.width))]
    # Each share of the rows packs all of `b` again, which costs about as much as two more tiles.
    axis = min(range(3), key=lambda i: (cuts[i][0][1].length + 2 * tile.height * (i == 1)) / lengths[i])
    whole = [slice(0, length) for length in lengths]
    return [(*whole[:axis], slice(first, first + part.length), *whole[axis + 1 :]) for first, part in cuts[axis]]
