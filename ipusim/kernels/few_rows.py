"""The kernel of matrix products with so few rows that reading `b` is all their cost, so it is read once, unpacked.

It takes the `Extent` of `tiles`, and adds terms in the same order, so the two give the same bits.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ipusim.kernels import DEPTH
from ipusim.kernels.calls import KERNEL
from ipusim.kernels.jit import FLOAT, SIZE, Function, compiled_once
from ipusim.kernels.tiles import LANES, Extent, Span

MOST_ROWS = 4
_COLUMNS = 2048  # The sums of this many columns fit in the L1 cache.
_TERMS_AT_ONCE = 8
_ZERO = ir.VectorType(FLOAT, LANES)(None)


@compiled_once
def kernel(height: int, transposed: bool) -> Any:
    """The function of an `Extent` with `height` rows, `out`, `a` and `b`."""
    code = _Product(height)
    extent = code.extent
    with code.loop(SIZE(0), extent.batch_count) as (batch, _):
        out, a, b = (code.gep(x, [code.entry(extent.batches, batch, i, 3)]) for i, x in enumerate(code.operands))
        outs, rows = (
            [code.gep(x, [code.entry(extent.rows, SIZE(row), operand, 2)]) for row in range(height)]
            for operand, x in enumerate((out, a))
        )
        with (
            code.pieces(extent.first_column, extent.last_column, SIZE(LANES if transposed else _COLUMNS)) as columns,
            code.pieces(SIZE(0), extent.term_count, SIZE(DEPTH)) as terms,
        ):
            (code.down_columns if transposed else code.along_rows)(rows, b, terms, columns)
            code.add_sums(outs, columns, is_first=code.icmp_signed("==", terms[0], SIZE(0)))
    return code.compile()


class _Product(Function):
    def __init__(self, height: int) -> None:
        super().__init__(*KERNEL)
        self.extent = Extent(*(self.item(self.arguments[0], SIZE(i)) for i in range(len(Extent._fields))))
        self.operands = [self.item(self.arguments[1], SIZE(i)) for i in range(3)]
        scratch = self.item(self.arguments[1], SIZE(-1))
        self._sums = [self.gep(scratch, [SIZE(row * (_COLUMNS + LANES))]) for row in range(height)]

    def along_rows(self, rows: list[Any], b: Any, terms: Span, columns: Span) -> None:
        """Add a few lines of `b` at a time to the sums, so that it is read in the order of its addresses."""
        count, k = self.sub(columns[1], columns[0]), terms[0]
        with self.pieces(SIZE(0), count, SIZE(LANES)) as (at, _):
            for sums in self._sums:
                self.write(_ZERO, sums, at)
        for step in (_TERMS_AT_ONCE, 1):
            with self.loop(k, terms[1], step) as (k, _):
                ks = [self.add(k, SIZE(i)) for i in range(step)]
                lines = [self.gep(b, [self.add(self.entry(self.extent.b_terms, i), columns[0])]) for i in ks]
                factors = [[self._factor(row, i) for i in ks] for row in rows]
                with self.pieces(SIZE(0), count, SIZE(LANES)) as (at, stop):
                    vectors = [self.read(line, at, LANES, self.mask(self.sub(stop, at), LANES)) for line in lines]
                    for sums, own in zip(self._sums, factors):
                        total = self.read(sums, at, LANES)
                        for factor, vector in zip(own, vectors):
                            total = self.multiply_add(factor, vector, total)
                        self.write(total, sums, at)

    def down_columns(self, rows: list[Any], b: Any, terms: Span, columns: Span) -> None:
        """Turn a square of a transposed `b` at a time. Columns beyond the last repeat it, and are never stored."""
        numbers = (self.least(self.add(columns[0], SIZE(i)), self.sub(columns[1], SIZE(1))) for i in range(LANES))
        sources = [self.gep(b, [self.mul(column, self.extent.column_stride)]) for column in numbers]

        def add_term(totals: list[Any], k: Any, vector: Any) -> None:
            totals[:] = [self.multiply_add(self._factor(row, k), vector, total) for row, total in zip(rows, totals)]

        with self.loop(*terms, LANES, [_ZERO] * len(rows)) as (k, totals):
            for i, vector in enumerate(self.transposed([self.read(x, k, LANES) for x in sources])):
                add_term(totals, self.add(k, SIZE(i)), vector)
        with self.loop(k, terms[1], carried=totals) as (k, totals):
            vector = _ZERO
            for lane, source in enumerate(sources):
                vector = self.insert_element(vector, self.item(source, k), SIZE(lane))
            add_term(totals, k, vector)
        for sums, total in zip(self._sums, totals):
            self.write(total, sums, SIZE(0))

    def add_sums(self, outs: list[Any], columns: Span, is_first: Any) -> None:
        with self.pieces(*columns, SIZE(LANES)) as (column, stop):
            mask = self.mask(self.sub(stop, column), LANES)
            for out, sums in zip(outs, self._sums):
                own = self.read(sums, self.sub(column, columns[0]), LANES)
                self.write(
                    self.select(is_first, own, self.fadd(self.read(out, column, LANES, mask), own)), out, column, mask
                )

    def _factor(self, row: Any, k: Any) -> Any:
        return self.splat(self.item(row, self.entry(self.extent.a_terms, k)), LANES)
