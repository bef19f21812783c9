"""Turning formulas of terms into a table of compiled steps, and running it on every tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.kernels import term_steps as steps
from ipusim.kernels.calls import address_of, aligned_floats
from ipusim.kernels.term_steps import HEIGHT, TILE, WIDTH, Operand
from ipusim.kernels.terms import (
    Dense,
    Formula,
    Matrices,
    Product,
    Scattered,
    Term,
    TermRows,
    data_of,
    line_addresses,
    section_of,
    unchanged,
)
from ipusim.pool import check_cancelled, map_shares

_BAND_FLOATS = 1 << 16  # For packed left factors, which must fit in the L2 cache.
_STRIPE_FLOATS = 1 << 21  # For packed right factors, which must fit in the L3 cache.
_TALLEST_BAND = 1 << 10
_THREADED_WORK = 1 << 22

Fields = list[Any]
"""A step for several matrices at once: each field is one number for all, or an array with one for each."""


def write_each(matrices: Matrices, out: np.ndarray) -> None:
    """Compute the matrices into a C-ordered (count, m, n)."""
    addresses = out.ctypes.data + np.arange(len(out)) * out[0].nbytes
    _run(matrices, np.zeros(len(out), np.intp), addresses)


def write_sum(matrices: Matrices, siblings: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Compute the tree sum of a power of two of matrices, and add the sums that wait on the next levels to it.

    `out` may be one of those only if `is_exact` holds, since otherwise the work may have to be done again.
    """
    count = len(matrices.rows)
    numbers = np.arange(1, count + 1)
    # Each trailing 1 of a number is a level with a sibling waiting.
    levels = np.log2(numbers & -numbers).astype(np.intp)
    waiting = {int(levels[-1]) + index: sibling for index, sibling in enumerate(siblings)}
    levels[-1] += len(siblings)
    _run(matrices, levels, np.where(numbers == count, out.ctypes.data, 0), waiting)


def is_exact(matrices: Matrices) -> bool:
    """Tell whether the first attempt is sure to succeed. Otherwise it rounds by a short cut that overflow defeats."""
    return not all(term.is_linear for term in matrices.terms) or not any(term.rounds for term in matrices.terms)


def _run(
    matrices: Matrices, levels: np.ndarray, targets: np.ndarray, waiting: dict[int, np.ndarray] | None = None
) -> None:
    (m, n), waiting = matrices.shape, waiting or {}
    height = m // math.lcm(*(term.sections for term in matrices.terms))
    for top in range(0, m, height):
        terms = matrices.terms if height == m else [section_of(term, top, top + height) for term in matrices.terms]
        section = matrices._replace(shape=(height, n), terms=terms)
        places, sums = (
            targets + (targets != 0) * (4 * top * n),
            {x: y.reshape(-1)[top * n :] for x, y in waiting.items()},
        )
        for assumes_finite in (False,) if is_exact(matrices) else (True, False):
            if _Table(section, levels, places, sums, assumes_finite).run():
                break


class _Table:
    def __init__(
        self,
        matrices: Matrices,
        levels: np.ndarray,
        targets: np.ndarray,
        waiting: dict[int, np.ndarray],
        assumes_finite: bool,
    ) -> None:
        """Matrix i takes up `levels[i]` waiting sums, and is then stored at `targets[i]` unless that is 0."""
        self.shape, self.assumes_finite = matrices.shape, assumes_finite
        self.kept: list[Any] = []
        """Arrays that the table points to."""
        self.shared: dict[int, int] = {}
        """The slots, numbered from -1 down, of the dense matrices that are loaded once for all."""
        self.last_slot = steps.FIRST_FREE_SLOT
        self.lines: list[np.ndarray] = []
        """For each product, the addresses of the left and right lines of each term of its inner axis."""
        self.depth = 0
        parts: list[tuple[np.ndarray, list[Fields]]] = []
        for (term, rows), numbers in matrices.by_term():
            self.steps: list[Fields] = []
            self._formula(_as_formula(term), rows, steps.FIRST_FREE_SLOT, levels[numbers])
            parts.append((numbers, self.steps))
        stored = np.flatnonzero(targets)
        parts.append((stored, [self._matrix(True, levels[stored], targets[stored])]))
        loads = [*self.shared.items(), *((x.ctypes.data, level) for level, x in waiting.items())]
        parts.append((np.array([-1]), [self._matrix(False, slot, address) for address, slot in loads]))
        self.table = _in_order(parts)

    def run(self) -> bool:
        """Tell whether every result is finite."""
        (m, n), depth = self.shape, self.depth
        factors = np.concatenate([np.empty((2, 0), np.int64), *self.lines], axis=1)
        band = min(_TALLEST_BAND, max(8, _BAND_FLOATS // HEIGHT // max(1, depth)) * HEIGHT)
        stripe = max(1, _STRIPE_FLOATS // WIDTH // max(1, depth)) * WIDTH
        right = aligned_floats(depth * min(stripe, n + WIDTH))
        share = map_shares if m * n * (depth + len(self.table)) >= _THREADED_WORK else lambda work, all: [work(all)]
        pack_left, pack_right, run_table = steps.packing(HEIGHT), steps.packing(WIDTH), steps.table_runner()
        left_lines, right_lines = (x.ctypes.data for x in factors)

        def pack(columns: Sequence[int]) -> None:
            panels = right[(columns[0] - first) * depth :].ctypes.data
            pack_right(right_lines, depth, panels, columns[0], min(columns[-1] + WIDTH, n))

        def run_rows(tops: Sequence[int]) -> bool:
            memory, left = aligned_floats((len(self.shared) + self.last_slot + 1) * TILE), aligned_floats(depth * band)
            memory[:] = 0
            slots, end = memory[len(self.shared) * TILE :], min(tops[-1] + HEIGHT, m)
            fixed = self.table.ctypes.data, *self.table.shape, slots.ctypes.data, left.ctypes.data, right.ctypes.data
            for top in range(tops[0], end, band):
                check_cancelled()
                pack_left(left_lines, depth, fixed[-2], top, min(top + band, end))
                run_table(*fixed, depth, top, min(top + band, end), first, last)
            return not slots[steps.PROBE_SLOT * TILE :][:TILE].any()

        is_finite = True
        for first in range(0, n, stripe):
            last = min(first + stripe, n)
            if depth:
                share(pack, range(first, last, WIDTH))
            is_finite &= all(share(run_rows, range(0, m, HEIGHT)))
        return is_finite

    def _in_slot(self, term: Term, rows: np.ndarray, slot: int) -> int:
        """Add the steps that compute a term, using `slot` and later ones. Return the slot that it is then in."""
        self.last_slot = max(self.last_slot, slot)
        if isinstance(term, Dense) and term.data.shape[1:] == self.shape:
            if len(term.data) == 1:
                return self.shared.setdefault(term.data.ctypes.data, -1 - len(self.shared))
            self.steps.append(self._matrix(False, slot, _addresses(term.data, rows)))
        elif isinstance(term, Scattered):
            base = self._in_slot(term.base.term, term.base.rows[rows], slot) if term.base else steps.ZERO_SLOT
            self.steps.append([address_of(steps.scatter_step()), slot, base, self.shape[1], *self._entries(term, rows)])
        else:
            self._formula(_as_formula(term), rows, slot, None)
        return slot

    def _formula(self, formula: Formula, rows: np.ndarray, slot: int, levels: np.ndarray | None) -> None:
        """Given `levels`, the result joins the tree."""
        found: dict[int, tuple[Operand, Fields]] = {}
        free = slot
        # The operand with the most steps comes first, so that a running sum needs only one slot.
        for index, (term, own) in sorted(enumerate(formula.operands), key=lambda item: -item[1].term.steps):
            own, function = own[rows] if len(own) else rows, None
            has_product = any(operand.kind == "product" for operand, _ in found.values())
            if isinstance(term, Formula) and [type(x.term) for x in term.operands] == [Product] and not has_product:
                function, (term, inner_rows) = term.function, term.operands[0]
                own = inner_rows[own]
            if isinstance(term, Product) and not has_product:  # Only one product's tile fits in the registers.
                found[index] = Operand("product", function), self._product(term, own)
            elif isinstance(term, Dense) and term.data.shape[1:] != self.shape:
                found[index] = self._broadcast(term.data, own)
            else:
                found[index] = Operand("slot"), [self._in_slot(term, own, free)]
                free += 1
        operands, fields = zip(*(found[index] for index in sorted(found)))
        kernel = steps.formula_step(formula.function, operands, self.assumes_finite)
        target = [slot, 0] if levels is None else [levels, levels]
        self.steps.append([address_of(kernel), *target, *(field for some in fields for field in some)])

    def _product(self, product: Product, rows: np.ndarray) -> Fields:
        lines = np.stack([line_addresses(data_of(factor), own[rows]) for factor, own in (product.left, product.right)])
        depths = np.full(len(rows), product.depth)
        if product.spans is not None:
            (start, stop), k = product.spans[rows].T[..., None], np.arange(product.depth)
            lines, depths = lines[:, (start <= k) & (k < stop)], (stop - start)[:, 0]
        self.lines.append(np.ascontiguousarray(lines.reshape(2, -1)))
        first, self.depth = self.depth + np.cumsum(depths) - depths, self.depth + int(depths.sum())
        return [first, depths]

    def _broadcast(self, data: np.ndarray, rows: np.ndarray) -> tuple[Operand, Fields]:
        kind = "rows" if data.shape[1] > 1 else "columns" if data.shape[2] > 1 else "scalar"
        if kind != "scalar":  # The last tile reads past the end.
            data = np.concatenate([data.reshape(len(data), -1), np.zeros((len(data), WIDTH), np.float32)], axis=1)
            self.kept.append(data)
        return Operand(kind), [_addresses(data, rows)]

    def _entries(self, term: Scattered, rows: np.ndarray) -> Fields:
        lines, tiles = term.lines[rows], -(-self.shape[0] // HEIGHT)
        inside = lines >= 0
        tile_of = (np.arange(len(rows))[:, None] * tiles + lines // HEIGHT)[inside]
        entries = np.stack([lines[inside], term.addresses[rows][inside]], axis=1)[np.argsort(tile_of, kind="stable")]
        starts = np.cumsum(np.bincount(tile_of + 1, minlength=len(rows) * tiles + 1), dtype=np.int64)
        self.kept += [entries, starts]
        return [starts.ctypes.data + np.arange(len(rows)) * tiles * starts.itemsize, entries.ctypes.data]

    def _matrix(self, stores: bool, slot: Any, address: Any) -> Fields:
        return [address_of(steps.matrix_step(stores)), slot, address, *self.shape]


def _as_formula(term: Term) -> Formula:
    """Wrap a term in a formula. The operand's empty `rows` means: use the caller's rows."""
    return term if isinstance(term, Formula) else Formula(unchanged, [TermRows(term, np.empty(0, np.intp))])


def _in_order(parts: Sequence[tuple[np.ndarray, list[Fields]]]) -> np.ndarray:
    """Write out each part's steps for each of its matrices, in the order of their numbers."""
    width = max(len(step) for _, some in parts for step in some)
    tables = [np.zeros((len(numbers), len(some), width), np.int64) for numbers, some in parts]
    for table, (_, some) in zip(tables, parts):
        for index, step in enumerate(some):
            for place, field in enumerate(step):
                table[:, index, place] = field
    owners = np.concatenate([np.repeat(numbers, len(some)) for numbers, some in parts])
    return np.concatenate([table.reshape(-1, width) for table in tables])[np.argsort(owners, kind="stable")]


def _addresses(data: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return data.ctypes.data + rows * data.strides[0]
