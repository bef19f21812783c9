"""Products with a short inner axis, alone or summed over replicas in the order of the tree.

BLAS spends most of such a product storing its result, and NumPy then reads that again to sum it. Here a small tile of
each replica's product is made in registers and folded at once. One kernel serves both uses, so they agree bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.formats import Overflow
from ipusim.kernels.axes import steps_of
from ipusim.kernels.jit import FLOAT, FLOATS, SIZE, Function, compiled_once, vector_lanes
from ipusim.kernels.rounding import emit_rounding
from ipusim.pool import map_shares
from ipusim.types import FLOAT16

_LANES = vector_lanes()
_VECTORS = 2
_HEIGHT, _WIDTH = (8 if _LANES == 16 else 4), _VECTORS * _LANES  # A tile takes half of the vector registers.
_TREE_LEVELS = 32
_PANEL_BYTES = 1 << 19  # Of the right factor, which should stay in the second-level cache.


def outer_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` for float32 (rows, m, k) and (rows, k, n), where either may have one row."""
    result = np.empty((max(len(a), len(b)), a.shape[1], b.shape[2]), np.float32)
    for row, out in enumerate(result):
        _multiply(a[row % len(a)][None], b[row % len(b)][None], None, out)
    return result


def sum_of_outer_products(a: np.ndarray, b: np.ndarray, half: Overflow | None) -> np.ndarray:
    """Return the tree sum of `a @ b` over a power of two of rows. With `half`, each product is rounded to float16."""
    result = np.empty((a.shape[1], b.shape[2]), np.float32)
    _multiply(a, b, half, result)
    return result


def _multiply(a: np.ndarray, b: np.ndarray, half: Overflow | None, out: np.ndarray) -> None:
    members, m, k = a.shape
    left, right = _panels(a.mT, _HEIGHT), _panels(b, _WIDTH)
    shape = len(left) * _HEIGHT, len(right) * _WIDTH
    padded = out if out.shape == shape else np.empty(shape, np.float32)
    kernel = _kernel(half)
    step = max(1, _PANEL_BYTES // right[0].nbytes)

    def run(rows: Sequence[int]) -> None:
        for column in range(0, len(right), step):
            pointers = left[rows[0]], right[column], padded[rows[0] * _HEIGHT :, column * _WIDTH :]
            counts = len(rows), min(step, len(right) - column), members, k, shape[1]
            kernel(*(x.ctypes.data for x in pointers), *counts)

    map_shares(run, range(len(left)))
    if padded is not out:
        out[...] = padded[:m, : out.shape[1]]


def _panels(x: np.ndarray, width: int) -> np.ndarray:
    """Repack (members, k, n) as (n / width, members, k, width), so that a tile reads its factors in sequence."""
    x = x if x.strides[2] == x.itemsize else np.ascontiguousarray(x)
    panels = np.empty((-(-x.shape[2] // width), *x.shape[:2], width), np.float32)
    kernel, steps = _packing(width), steps_of(x.shape, x.strides)[:2]

    def pack(members: Sequence[int]) -> None:
        first = members[0]
        kernel(x[first].ctypes.data, panels[0, first].ctypes.data, len(members), *x.shape[1:], *steps, panels[0].size)

    map_shares(pack, range(len(x)))
    return panels


@compiled_once
def _packing(width: int) -> Any:
    code = Function(FLOATS, FLOATS, *[SIZE] * 6)
    x, panels, members, k, n, member_stride, stride, panel_size = code.arguments
    with code.loop(SIZE(0), members) as (member, _), code.pieces(SIZE(0), n, SIZE(width)) as (first, stop):
        source = code.gep(x, [code.add(code.mul(member, member_stride), first)])
        panel = code.gep(panels, [code.mul(code.sdiv(first, SIZE(width)), panel_size)])
        with code.loop(SIZE(0), k) as (step, _):
            vector = code.read(source, code.mul(step, stride), width, code.mask(code.sub(stop, first), width))
            code.write(vector, panel, code.mul(code.add(code.mul(member, k), step), SIZE(width)))
    return code.compile()


@compiled_once
def _kernel(half: Overflow | None) -> Any:
    code = Function(FLOATS, FLOATS, FLOATS, SIZE, SIZE, SIZE, SIZE, SIZE)
    left, right, out, rows, columns, members, k, out_stride = code.arguments
    pending = code.scratch(_TREE_LEVELS * _HEIGHT * _WIDTH)  # For each level, a tile awaiting its sibling.
    steps = code.mul(members, k)
    with code.loop(SIZE(0), rows) as (row, _), code.loop(SIZE(0), columns) as (column, _):
        a = code.gep(left, [code.mul(row, code.mul(steps, SIZE(_HEIGHT)))])
        b = code.gep(right, [code.mul(column, code.mul(steps, SIZE(_WIDTH)))])
        zeros = [ir.VectorType(FLOAT, _LANES)(None)] * (_HEIGHT * _VECTORS)
        with code.loop(SIZE(0), members, carried=zeros) as (member, total):
            tile = _product(code, a, b, code.mul(member, k), k, zeros)
            tile = [emit_rounding(code, vector, FLOAT16, half) for vector in tile] if half else tile
            total[:] = _fold(code, tile, member, pending)
        corner = code.add(code.mul(code.mul(row, SIZE(_HEIGHT)), out_stride), code.mul(column, SIZE(_WIDTH)))
        for place, vector in enumerate(total):
            offset = code.add(code.mul(SIZE(place // _VECTORS), out_stride), SIZE(place % _VECTORS * _LANES))
            code.write(vector, out, code.add(corner, offset))
    return code.compile()


def _product(code: Function, a: Any, b: Any, first: Any, k: Any, zeros: list[Any]) -> list[Any]:
    with code.loop(first, code.add(first, k), carried=zeros) as (step, tile):
        heights, widths = (code.gep(x, [code.mul(step, SIZE(length))]) for x, length in ((a, _HEIGHT), (b, _WIDTH)))
        across = [code.read(widths, SIZE(j * _LANES), _LANES) for j in range(_VECTORS)]
        for i in range(_HEIGHT):
            factor = code.splat(code.load(code.gep(heights, [SIZE(i)])), _LANES)
            for place, other in enumerate(across, start=i * _VECTORS):
                tile[place] = code.multiply_add(factor, other, tile[place])
    return tile


def _fold(code: Function, tile: list[Any], member: Any, pending: Any) -> list[Any]:
    """Count in binary: each trailing 1 of the member's number is a level whose left sibling is waiting."""

    def offsets(level: Any) -> list[Any]:
        return [code.add(code.mul(level, SIZE(_HEIGHT * _WIDTH)), SIZE(place * _LANES)) for place in range(len(tile))]

    levels = code.cttz(code.not_(member), ir.IntType(1)(1))
    with code.loop(SIZE(0), levels, carried=tile) as (level, tile):
        tile[:] = [code.fadd(code.read(pending, at, _LANES), own) for at, own in zip(offsets(level), tile)]
    for at, vector in zip(offsets(levels), tile):
        code.write(vector, pending, at)
    return tile
