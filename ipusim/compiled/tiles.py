"""The kernel of matrix products whose operands are given by tables of offsets.

It computes `out[row + j] = sum(a[row + k] * b[k + j] for each k)`, where `row` and `k` stand for an offset of each
operand's own. So `a` can be the windows of an image, or a transpose, without being copied.

An element's terms are added in order, in runs of `DEPTH`, and the runs are added in order. Nothing else decides its
bits: not the tile that it falls in, nor which other rows are computed with it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from ipusim.compiled.calls import KERNEL
from ipusim.compiled.jit import FLOAT, SIZE, SIZES, Function, compiled_once, vector_lanes

LANES = vector_lanes()
DEPTH = 256
"""Long enough to repay storing a tile. Short enough for a panel to stay in cache, and for a sum to round well."""
BAND = 480
"""The rows that use a panel of `b` once it is packed. Their part of `a` stays in the second-level cache."""
_CACHE_LINE = 16


class Tile(NamedTuple):
    """The part of the result that is held in registers, and the form of `b` that a kernel is built for."""

    height: int
    vectors: int
    ragged: bool
    """The columns do not fill their last tile."""
    transposed: bool
    """`b` is contiguous along k, rather than along its columns."""

    @property
    def width(self) -> int:
        return self.vectors * LANES


class Extent(NamedTuple):
    """What a call computes. Each is a number, or the address of a table of int64 offsets in floats."""

    batches: Any
    """For each product, where its `out`, `a` and `b` start."""
    batch_count: Any
    rows: Any
    """For each row, its offset in `out` and in `a`. The last is repeated to fill a tile."""
    row_count: Any
    a_terms: Any
    b_terms: Any
    term_count: Any
    first_column: Any
    last_column: Any
    column_stride: Any


@compiled_once
def kernel(tile: Tile) -> Any:
    """The function of an `Extent`, `out`, `a` and `b`. There must be at least one term."""
    code = Function(*KERNEL)
    fields, operands = code.arguments
    starts = [code.item(operands, SIZE(i)) for i in range(3)]
    extent = Extent(*(code.item(fields, SIZE(i)) for i in range(len(Extent._fields))))
    panel = code.alloca(FLOAT, SIZE(DEPTH * tile.width))
    panel.align = 64
    with code.loop(SIZE(0), extent.batch_count) as (batch, _):
        out, a, b = (code.gep(x, [code.entry(extent.batches, batch, i, 3)]) for i, x in enumerate(starts))
        with (
            code.pieces(SIZE(0), extent.row_count, SIZE(BAND)) as band,
            code.pieces(SIZE(0), extent.term_count, SIZE(DEPTH)) as terms,
            code.pieces(extent.first_column, extent.last_column, SIZE(tile.width)) as columns,
        ):
            count = code.sub(columns[1], columns[0])
            masks = [
                code.mask(code.sub(count, SIZE(j * LANES)), LANES) if tile.ragged else None for j in range(tile.vectors)
            ]
            if tile.transposed:
                _pack_transposed(code, tile, extent, b, panel, terms, columns)
            else:
                _pack(code, tile, extent, code.gep(b, [columns[0]]), panel, terms, masks)
            with code.pieces(*band, SIZE(tile.height)) as (top, _):
                rows = [code.add(top, SIZE(i)) for i in range(tile.height)]
                sources = [code.gep(a, [code.entry(extent.rows, row, 1, 2)]) for row in rows]
                targets = [code.gep(out, [code.add(code.entry(extent.rows, row, 0, 2), columns[0])]) for row in rows]
                places = [(target, SIZE(j * LANES), mask) for target in targets for j, mask in enumerate(masks)]
                for target, at, _ in places:
                    code.prefetch(target, at)
                sums = _multiply(code, tile, extent, sources, panel, terms)
                _store(code, sums, places, is_first=code.icmp_signed("==", terms[0], SIZE(0)))
    return code.compile()


def _pack(code: Function, tile: Tile, extent: Extent, b: Any, panel: Any, terms: Any, masks: list[Any]) -> None:
    with code.loop(*terms) as (k, _):
        source = code.gep(b, [code.entry(extent.b_terms, k)])
        target = code.gep(panel, [code.mul(code.sub(k, terms[0]), SIZE(tile.width))])
        for j, mask in enumerate(masks):
            code.write(code.read(source, SIZE(j * LANES), LANES, mask), target, SIZE(j * LANES))


def _pack_transposed(code: Function, tile: Tile, extent: Extent, b: Any, panel: Any, terms: Any, columns: Any) -> None:
    """Turn a square at a time. Columns beyond the last repeat it, and are never stored."""
    interleavings = [[i // 2 + half + i % 2 * LANES for i in range(LANES)] for half in (0, LANES // 2)]
    last = code.sub(columns[1], SIZE(1))
    with (
        code.loop(SIZE(0), SIZE(tile.width), LANES) as (j, _),
        code.pieces(terms[0], terms[1], SIZE(LANES)) as (k, stop),
    ):
        mask, first = code.mask(code.sub(stop, k), LANES), code.add(columns[0], j)
        starts = (code.mul(code.least(code.add(first, SIZE(i)), last), extent.column_stride) for i in range(LANES))
        square = [code.read(code.gep(b, [start]), k, LANES, mask) for start in starts]
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(square, square[LANES // 2 :])
            square = [code.shuffle(upper, lower, order) for upper, lower in pairs for order in interleavings]
        target = code.gep(panel, [code.add(code.mul(code.sub(k, terms[0]), SIZE(tile.width)), j)])
        for i, vector in enumerate(square):
            code.write(vector, target, SIZE(i * tile.width))


def _multiply(code: Function, tile: Tile, extent: Extent, rows: list[Any], panel: Any, terms: Any) -> list[Any]:
    zeros = [ir.VectorType(FLOAT, LANES)(None)] * (tile.height * tile.vectors)
    offsets = code.gep(code.inttoptr(extent.a_terms, SIZES), [terms[0]])
    with code.loop(SIZE(0), code.sub(terms[1], terms[0]), carried=zeros) as (k, sums):
        line, offset = code.gep(panel, [code.mul(k, SIZE(tile.width))]), code.item(offsets, k)
        code.prefetch(rows[-1], code.add(offset, SIZE(_CACHE_LINE)))  # If `a` is transposed, later tiles' rows.
        across = [code.read(line, SIZE(j * LANES), LANES) for j in range(tile.vectors)]
        for i, row in enumerate(rows):
            factor = code.splat(code.item(row, offset), LANES)
            for place, other in enumerate(across, start=i * tile.vectors):
                sums[place] = code.multiply_add(factor, other, sums[place])
    return sums


def _store(code: Function, sums: list[Any], places: list[Any], is_first: Any) -> None:
    def write(vectors: list[Any]) -> None:
        for vector, (target, offset, mask) in zip(vectors, places):
            code.write(vector, target, offset, mask)

    with code.if_else(is_first) as (first, later):
        with first:
            write(sums)
        with later:  # All are read before any is written, because a repeated row is in the tile twice.
            write([code.fadd(code.read(target, at, LANES, mask), x) for x, (target, at, mask) in zip(sums, places)])
