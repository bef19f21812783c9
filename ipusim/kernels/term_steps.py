"""The compiled steps that compute one tile of a formula of terms, and the loop that runs a table of them on each tile.

A step makes a tile in registers and leaves it in a slot, a tile of memory that stays in the nearest cache. Its row of
the table holds its function's address and then its fields. So each kind of step is compiled once, however many
micro-batches and replicas a formula has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ipusim.kernels.jit import FLOAT, FLOATS, SIZE, SIZES, Function, compiled_once, vector_lanes
from ipusim.kernels.lanes import Lanes, LineFunction

LANES = vector_lanes()
HEIGHT, WIDTH = (8 if LANES == 16 else 4), 2 * LANES  # A tile takes half of the vector registers.
TILE = HEIGHT * WIDTH
TREE_LEVELS = 32
"""The first slots hold, for each level of the tree, the sum that awaits its sibling."""
ZERO_SLOT, PROBE_SLOT, FIRST_FREE_SLOT = range(TREE_LEVELS, TREE_LEVELS + 3)

_VECTOR = ir.VectorType(FLOAT, LANES)
_PLACES = [(row, column) for row in range(HEIGHT) for column in range(0, WIDTH, LANES)]
_STEP = (SIZES, FLOATS, FLOATS, FLOATS, SIZE, SIZE)
_PACKED_AT_ONCE = 16


class Operand(NamedTuple):
    """How a formula's step finds one operand."""

    kind: str
    """"slot" has its number as a field, and "product" its first term in the panels and its depth. The others have an
    address: "scalar", "rows" for a number in each row, and "columns" for one in each column."""
    function: Callable[..., Any] | None = None
    """What is applied to a product first, such as its rounding."""


class _Step(LineFunction):
    def __init__(self) -> None:
        super().__init__(*_STEP)
        self._fields, self._slots, self.left, self.right, self.top, self.column = self.arguments
        self._read = 0

    def field(self) -> Any:
        self._read += 1
        return self.item(self._fields, SIZE(self._read))

    def address(self) -> Any:
        return self.inttoptr(self.field(), FLOATS)

    def slot(self, number: Any) -> Any:
        return self.gep(self._slots, [self.mul(number, SIZE(TILE))])

    def tile_in(self, slot: Any) -> list[Any]:
        return [self.read(slot, SIZE(at), LANES) for at in range(0, TILE, LANES)]

    def put(self, tile: list[Any], slot: Any) -> None:
        for number, vector in enumerate(tile):
            self.write(vector, slot, SIZE(number * LANES))

    def vectors(self, columns: Any) -> list[tuple[Any, Any]]:
        """The offset and mask of each vector across the tile, in a matrix that has `columns`."""
        remaining = self.sub(columns, self.column)
        return [(SIZE(at), self.mask(self.sub(remaining, SIZE(at)), LANES)) for at in range(0, WIDTH, LANES)]

    def product(self, first: Any, depth: Any) -> list[Any]:
        """The terms are added in order, as in `tiles`, so both give the same bits."""
        with self.loop(first, self.add(first, depth), carried=[_VECTOR(None)] * len(_PLACES)) as (k, tile):
            left, right = (self.gep(x, [self.mul(k, SIZE(n))]) for x, n in ((self.left, HEIGHT), (self.right, WIDTH)))
            across = {at: self.read(right, SIZE(at), LANES) for at in range(0, WIDTH, LANES)}
            down = [self.splat(self.item(left, SIZE(row)), LANES) for row in range(HEIGHT)]
            tile[:] = [self.multiply_add(down[row], across[at], x) for (row, at), x in zip(_PLACES, tile)]
        return tile

    def operand(self, kind: str) -> Lanes:
        """Its places are numbers into `_PLACES`."""
        if kind == "product":
            tile = self.product(self.field(), self.field())
            return Lanes(self, lambda place: tile[place.index])
        if kind == "slot":
            slot = self.slot(self.field())
            return Lanes(self, lambda place: self.read(slot, SIZE(place.index * LANES), LANES))
        start = self.address()
        if kind == "scalar":
            return Lanes(self, self.read(start, SIZE(0), 1))
        if kind == "rows":
            start = self.gep(start, [self.top])
            return Lanes(self, lambda place: self.splat(self.item(start, SIZE(_PLACES[place.index][0])), LANES))
        start = self.gep(start, [self.column])
        return Lanes(self, lambda place: self.read(start, SIZE(_PLACES[place.index][1]), LANES))


@compiled_once
def formula_step(function: Callable[..., Any], operands: tuple[Operand, ...], assumes_finite: bool) -> Any:
    """Fields: the result's slot, how many levels of the tree to add to it first, and those of each operand."""
    code = _Step()
    code.assumes_finite = assumes_finite
    target, levels = code.field(), code.field()
    values = [code.operand(x.kind) for x in operands]
    result = function(*(x.function(value) if x.function else value for x, value in zip(operands, values)))
    with code.loop(SIZE(0), levels, carried=[result.vector_at(place) for place in range(len(_PLACES))]) as (
        level,
        tile,
    ):
        tile[:] = [code.fadd(waiting, own) for waiting, own in zip(code.tile_in(code.slot(level)), tile)]
    code.put(tile, code.slot(target))
    return code.compile()


@compiled_once
def matrix_step(stores: bool) -> Any:
    """Load a slot from a matrix, or store it there. Fields: the slot, and the matrix's address, rows and columns.

    Storing a value that is not finite leaves a NaN in the probe's slot.
    """
    code = _Step()
    slot, matrix, rows, columns = code.slot(code.field()), code.address(), code.field(), code.field()
    vectors, probe = code.vectors(columns), code.slot(SIZE(PROBE_SLOT))
    count = code.least(code.sub(rows, code.top), SIZE(HEIGHT))
    with code.loop(SIZE(0), count, carried=[code.read(probe, SIZE(0), LANES)]) as (row, seen):
        own = code.gep(slot, [code.mul(row, SIZE(WIDTH))])
        line = code.gep(matrix, [code.add(code.mul(code.add(code.top, row), columns), code.column)])
        for at, mask in vectors:
            code.prefetch(line, code.add(at, SIZE(WIDTH)))
            if stores:
                code.write(vector := code.read(own, at, LANES), line, at, mask)
                seen[0] = code.fadd(seen[0], code.select(mask, code.fsub(vector, vector), _VECTOR(None)))
            else:
                code.write(code.read(line, at, LANES, mask), own, at)
    code.write(seen[0], probe, SIZE(0))
    return code.compile()


@compiled_once
def scatter_step() -> Any:
    """Fields: the result's slot, the base's, the matrix's columns, and two tables.

    The second table has a line and an address for each vector. The first says where each tile's vectors start in it.
    """
    code = _Step()
    target, source, columns, starts, entries = (code.field() for _ in range(5))
    with code.if_then(code.icmp_signed("!=", target, source)):
        code.put(code.tile_in(code.slot(source)), code.slot(target))
    tile = code.udiv(code.top, SIZE(HEIGHT))
    with code.loop(code.entry(starts, tile), code.entry(starts, tile, 1)) as (entry, _):
        own = code.gep(code.slot(target), [code.mul(code.sub(code.entry(entries, entry, 0, 2), code.top), SIZE(WIDTH))])
        vector = code.gep(code.inttoptr(code.entry(entries, entry, 1, 2), FLOATS), [code.column])
        for at, mask in code.vectors(columns):
            code.write(code.fadd(code.read(own, at, LANES), code.read(vector, at, LANES, mask)), own, at)
    return code.compile()


@compiled_once
def table_runner() -> Any:
    """Run a table on the tiles of some rows and columns, given the factors of those as `packing` leaves them."""
    code = Function(SIZES, SIZE, SIZE, FLOATS, FLOATS, FLOATS, SIZE, SIZE, SIZE, SIZE, SIZE)
    table, steps, fields, slots, left, right, depth, first_row, last_row, first_column, last_column = code.arguments
    end = code.mul(steps, fields)
    with (
        code.pieces(first_column, last_column, SIZE(WIDTH)) as (column, _),
        code.pieces(first_row, last_row, SIZE(HEIGHT)) as (top, _),
    ):
        panels = [
            code.gep(x, [code.mul(code.sub(at, first), depth)])
            for x, at, first in ((left, top, first_row), (right, column, first_column))
        ]
        with code.pieces(SIZE(0), end, fields) as (start, _):
            step = code.gep(table, [start])
            function = code.inttoptr(code.load(step), ir.FunctionType(ir.VoidType(), _STEP).as_pointer())
            code.call(function, [step, slots, *panels, top, column])
    return code.compile()


@compiled_once
def packing(width: int) -> Any:
    """Copy a span of each of some lines into panels of (lines, width), so that a tile reads its factors in sequence."""
    code = Function(SIZE, SIZE, FLOATS, SIZE, SIZE)
    lines, depth, panels, start, stop = code.arguments
    with code.pieces(SIZE(0), depth, SIZE(_PACKED_AT_ONCE)) as some, code.pieces(start, stop, SIZE(width)) as span:
        panel = code.gep(panels, [code.mul(code.sub(span[0], start), depth)])
        mask = code.mask(code.sub(span[1], span[0]), width)
        with code.loop(*some) as (k, _):
            ahead = code.least(code.add(k, SIZE(_PACKED_AT_ONCE)), code.sub(depth, SIZE(1)))
            code.prefetch(code.inttoptr(code.entry(lines, ahead), FLOATS), span[0])
            vector = code.read(code.inttoptr(code.entry(lines, k), FLOATS), span[0], width, mask)
            code.write(vector, panel, code.mul(k, SIZE(width)))
    return code.compile()
