"""The kernel of matrix products whose operands are given by tables of offsets.

It computes `out[row + j] = sum(a[row + k] * b[k + j] for each k)`, where `row` and `k` stand for an offset of each
operand's own. So `a` can be the windows of an image, or a transpose, without being copied.

An element's terms are added in order, in runs of `DEPTH`, and the runs are added in order. Nothing else decides its
bits: not the tile that it falls in, nor which other rows are computed with it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from ipusim.kernels import DEPTH
from ipusim.kernels.calls import KERNEL, SCRATCH_FLOATS
from ipusim.kernels.jit import CACHE_LINE, FLOAT, SIZE, SIZES, Function, compiled_once, vector_lanes

LANES = vector_lanes()
BAND = 528
"""The rows that use a panel of `b` once it is packed. Their part of `a` stays in the second-level cache."""
_STRIPE = 128  # The columns that are packed at once. Shorter reads of a large `b` would each wait for memory.
_PITCH = DEPTH + 4  # Panels a power of two apart would evict each other.

Span = tuple[Any, Any]


class Tile(NamedTuple):
    """The part of the result that is held in registers, and the form of the operands that a kernel is built for."""

    height: int
    vectors: int
    ragged: bool
    """The columns do not fill their last tile."""
    transposed: bool
    """`b` is contiguous along k, rather than along its columns."""
    adjacent_rows: bool
    """The rows of a tile are neighbours in `a`, so its terms are far apart, and it is packed too."""
    is_panel: bool = False
    """`b` is contiguous and one tile wide, so it needs no packing."""

    @property
    def width(self) -> int:
        return self.vectors * LANES


class Extent(NamedTuple):
    """What a call computes. Each is a number, or the address of a table of int64 offsets in floats."""

    batches: Any
    """For each product, where its `out`, `a` and `b` start."""
    batch_count: Any
    rows: Any
    """For each row, its offset in `out` and in `a`. A row may be repeated to fill its tile."""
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
    code = _Product(tile)
    extent = code.extent
    with code.loop(SIZE(0), extent.batch_count) as (batch, _):
        out, a, b = (code.gep(x, [code.entry(extent.batches, batch, i, 3)]) for i, x in enumerate(code.operands))
        with (
            code.pieces(SIZE(0), extent.row_count, SIZE(BAND)) as band,
            code.pieces(SIZE(0), extent.term_count, SIZE(DEPTH)) as terms,
        ):
            if tile.adjacent_rows:
                code.pack_rows(a, band, terms)
            with code.pieces(extent.first_column, extent.last_column, SIZE(_STRIPE)) as stripe:
                if tile.is_panel:
                    code.multiply_band(out, a, band, terms, stripe, code.gep(b, [code.mul(terms[0], SIZE(tile.width))]))
                else:
                    (code.pack_transposed if tile.transposed else code.pack)(b, terms, stripe)
                    with code.pieces(*stripe, SIZE(tile.width)) as columns:
                        code.multiply_band(out, a, band, terms, columns, code.panel(stripe, columns[0]))
    return code.compile()


class _Product(Function):
    def __init__(self, tile: Tile) -> None:
        super().__init__(*KERNEL)
        self.tile = tile
        self.extent = Extent(*(self.item(self.arguments[0], SIZE(i)) for i in range(len(Extent._fields))))
        self.operands = [self.item(self.arguments[1], SIZE(i)) for i in range(3)]
        assert _PITCH * (_STRIPE + BAND) <= SCRATCH_FLOATS
        self._panels = self.item(self.arguments[1], SIZE(-1))
        self._packed_rows = self.gep(self._panels, [SIZE(_PITCH * _STRIPE)])

    def panel(self, stripe: Span, column: Any) -> Any:
        """The packed part of `b` for the tiles that start at `column`, as `[terms, width]`."""
        return self.gep(self._panels, [self.mul(self.sub(column, stripe[0]), SIZE(_PITCH))])

    def pack(self, b: Any, terms: Span, stripe: Span) -> None:
        with self.loop(*terms) as (k, _):
            source = self.gep(b, [self.entry(self.extent.b_terms, k)])
            with self.pieces(*stripe, SIZE(self.tile.width)) as columns:
                target = self.gep(self.panel(stripe, columns[0]), [self._steps(terms, k, self.tile.width)])
                for at, mask in self._vectors(columns):
                    self.write(self.read(source, self.add(columns[0], at), LANES, mask), target, at)

    def pack_transposed(self, b: Any, terms: Span, stripe: Span) -> None:
        """Turn a square at a time. Columns beyond the last repeat it, and are never stored."""
        width, last = self.tile.width, self.sub(stripe[1], SIZE(1))
        with self.pieces(*stripe, SIZE(width)) as (left, _), self.loop(SIZE(0), SIZE(width), LANES) as (j, _):
            columns = (self.least(self.add(self.add(left, j), SIZE(i)), last) for i in range(LANES))
            sources = [self.gep(b, [self.mul(column, self.extent.column_stride)]) for column in columns]
            panel = self.gep(self.panel(stripe, left), [j])
            with self.pieces(*terms, SIZE(LANES)) as (k, stop):
                mask, target = self.mask(self.sub(stop, k), LANES), self.gep(panel, [self._steps(terms, k, width)])
                for i, vector in enumerate(self.transposed([self.read(x, k, LANES, mask) for x in sources])):
                    self.write(vector, target, SIZE(i * width))

    def pack_rows(self, a: Any, band: Span, terms: Span) -> None:
        """Each vector may spill into the next term's place, which is written later. Repeated rows become zeros."""
        height, lanes = self.tile.height, 1 << (self.tile.height - 1).bit_length()
        with self.pieces(*band, SIZE(height)) as (top, _):
            first, last = (self._row_in(1, top, i) for i in (0, height - 1))
            mask, source = self.mask(self.add(self.sub(last, first), SIZE(1)), lanes), self.gep(a, [first])
            target = self._rows_from(band, top)
            with self.loop(*terms) as (k, _):
                offset = self.entry(self.extent.a_terms, k)
                self.prefetch(source, self.add(offset, SIZE(CACHE_LINE)))
                self.write(self.read(source, offset, lanes, mask), target, self._steps(terms, k, height))

    def multiply_band(self, out: Any, a: Any, band: Span, terms: Span, columns: Span, panel: Any) -> None:
        height, vectors, out = self.tile.height, self._vectors(columns), self.gep(out, [columns[0]])
        with self.pieces(*band, SIZE(height)) as (top, _):
            places = [(self.gep(out, [self._row_in(0, top, i)]), *vector) for i in range(height) for vector in vectors]
            for target, at, _ in places:
                self.prefetch(target, at)
            if self.tile.adjacent_rows:
                rows = [self.gep(self._rows_from(band, top), [SIZE(i)]) for i in range(height)]
            else:
                rows = [self.gep(a, [self._row_in(1, top, i)]) for i in range(height)]
            self._store(self._sums(rows, terms, panel), places, is_first=self.icmp_signed("==", terms[0], SIZE(0)))

    def _sums(self, rows: list[Any], terms: Span, panel: Any) -> list[Any]:
        tile, offsets = self.tile, self.gep(self.inttoptr(self.extent.a_terms, SIZES), [terms[0]])
        zeros = [ir.VectorType(FLOAT, LANES)(None)] * (tile.height * tile.vectors)
        with self.loop(SIZE(0), self.sub(terms[1], terms[0]), carried=zeros) as (k, sums):
            line = self.gep(panel, [self.mul(k, SIZE(tile.width))])
            offset = self.mul(k, SIZE(tile.height)) if tile.adjacent_rows else self.item(offsets, k)
            across = [self.read(line, SIZE(j * LANES), LANES) for j in range(tile.vectors)]
            for i, row in enumerate(rows):
                factor = self.splat(self.item(row, offset), LANES)
                for place, other in enumerate(across, start=i * tile.vectors):
                    sums[place] = self.multiply_add(factor, other, sums[place])
        return sums

    def _store(self, sums: list[Any], places: list[Any], is_first: Any) -> None:
        """A row and its repeats share a place. So all are read before any is written, and the true one comes last."""

        def write(vectors: list[Any]) -> None:
            for vector, place in reversed(list(zip(vectors, places))):
                self.write(vector, *place)

        with self.if_else(is_first) as (first, later):
            with first:
                write(sums)
            with later:
                write([self.fadd(self.read(base, at, LANES, mask), x) for x, (base, at, mask) in zip(sums, places)])

    def _vectors(self, columns: Span) -> list[tuple[Any, Any]]:
        """The offset and mask of each vector across a tile."""
        count, starts = self.sub(columns[1], columns[0]), map(SIZE, range(0, self.tile.width, LANES))
        return [(at, self.mask(self.sub(count, at), LANES) if self.tile.ragged else None) for at in starts]

    def _row_in(self, operand: int, top: Any, row: int) -> Any:
        return self.entry(self.extent.rows, self.add(top, SIZE(row)), operand, 2)

    def _rows_from(self, band: Span, top: Any) -> Any:
        """The packed part of `a` for the tiles that start at row `top`, as `[terms, height]`."""
        return self.gep(self._packed_rows, [self._steps(band, top, _PITCH)])

    def _steps(self, span: Span, index: Any, step: int) -> Any:
        return self.mul(self.sub(index, span[0]), SIZE(step))
