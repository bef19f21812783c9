"""The tree sum of matrices that differ from each other only in a few scattered lines, as an embedding's gradients do.

The formula is computed once with nothing scattered, which gives the background, and once for just the lines that each
matrix touches. Where a subtree touches no line, its sum is the background doubled once for each level.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ipusim.kernels.jit import FLOATS, SIZE, Function, compiled_once
from ipusim.kernels.term_steps import LANES, TREE_LEVELS
from ipusim.kernels.term_tables import write_each
from ipusim.kernels.terms import Dense, Formula, Matrices, Scattered, Term, TermRows, data_of, parts_of
from ipusim.pool import map_shares

_SPAN = 4 * LANES
_FIRST = np.zeros(1, np.intp)


def sparse_sum(matrices: Matrices) -> np.ndarray | None:
    """Return the sum of a power of two of matrices, or None if they differ in more than their scattered lines."""
    picks, numbers = zip(*matrices.by_term())
    if any(term.depth for term in matrices.terms) or (scatters := _scatters(picks)) is None:
        return None
    (m, n), count = matrices.shape, len(matrices.rows)
    keys, addresses = [], []
    for alike in scatters:
        own = np.concatenate([(x.lines[rows] * count + i[:, None]).ravel() for (x, rows), i in zip(alike, numbers)])
        keys.append(own[own >= 0])
        addresses.append(np.concatenate([x.addresses[rows].ravel() for x, rows in alike])[own >= 0])
    touched, places = np.unique(np.concatenate([np.empty(0, np.int64), *keys]), return_inverse=True)
    lines, members = np.divmod(touched, count)
    entries = list(zip(np.split(places, np.cumsum([len(x) for x in keys])[:-1]), addresses))

    total, values = np.empty((1, m, n), np.float32), np.empty((1, len(touched), n), np.float32)
    write_each(Matrices.of(_on_lines(picks[0], slice(None), None), (m, n), 1), total)
    if len(touched):
        write_each(Matrices.of(_on_lines(picks[0], lines, entries), (len(touched), n), 1), values)
    starts, kernel = np.searchsorted(lines, np.arange(m + 1)).astype(np.int64), _tree_kernel()

    def run(some: Sequence[int]) -> None:
        arrays = (x.ctypes.data for x in (total, values, starts, members))
        kernel(*arrays, some[0], some[-1] + 1, n, count.bit_length() - 1)

    map_shares(run, range(m))
    return total[0]


def _scatters(picks: Sequence[TermRows]) -> list[list[tuple[Scattered, np.ndarray]]] | None:
    """List the terms' scatters side by side, outermost first, or return None if anything else in them differs."""
    first = picks[0].term
    if any(type(x.term) is not type(first) or len(parts_of(x.term)) != len(parts_of(first)) for x in picks):
        return None
    if isinstance(first, Dense):
        arrays = (data_of(term)[row] for term, rows in picks for row in np.unique(rows))
        return [] if all(_are_equal(first.data[picks[0].rows[0]], x) for x in arrays) else None
    if len({x.term.function for x in picks if isinstance(x.term, Formula)}) > 1:
        return None
    found = [[(term, rows) for term, rows in picks if isinstance(term, Scattered)]] * isinstance(first, Scattered)
    for parts in zip(*(parts_of(x.term) for x in picks)):
        if (inner := _scatters([TermRows(part.term, part.rows[x.rows]) for part, x in zip(parts, picks)])) is None:
            return None
        found += inner
    return found


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and (a.ctypes.data == b.ctypes.data or np.array_equal(a.view("u4"), b.view("u4")))


def _on_lines(pick: TermRows, lines: np.ndarray | slice, entries: list[tuple[np.ndarray, np.ndarray]] | None) -> Term:
    """Return one row of a term at some lines. Its scatters, outermost first, use up `entries`, or else add nothing."""
    term, rows = pick
    if isinstance(term, Dense):
        data = term.data[rows[0] : rows[0] + 1]
        return Dense(data if data.shape[1] == 1 else np.ascontiguousarray(data[:, lines]))
    own = entries.pop(0) if entries and isinstance(term, Scattered) else (np.empty(0, np.int64),) * 2
    parts = []
    for part in parts_of(term):
        parts.append(TermRows(_on_lines(TermRows(part.term, part.rows[rows]), lines, entries), _FIRST))
    if isinstance(term, Formula):
        return Formula(term.function, parts, rounds=term.rounds, is_linear=term.is_linear)
    return Scattered(parts[0] if parts else None, own[0][None], own[1][None], None, 0)


@compiled_once
def _tree_kernel() -> Any:
    """Replace some lines of the background with their sums. `starts` says which `values` and `members` each has."""
    code = Function(FLOATS, FLOATS, SIZE, SIZE, SIZE, SIZE, SIZE, SIZE)
    total, values, starts, members, first, last, n, levels = code.arguments
    # For each level, the sum of a subtree that touches nothing, and then the sums that await their siblings.
    memory = code.scratch(2 * TREE_LEVELS * _SPAN)

    def place(level: Any, is_waiting: Any) -> Any:
        return code.mul(code.add(level, code.mul(is_waiting, SIZE(TREE_LEVELS))), SIZE(_SPAN))

    with code.loop(first, last) as (line, _), code.pieces(SIZE(0), n, SIZE(_SPAN)) as (column, stop):
        mask, at = code.mask(code.sub(stop, column), _SPAN), code.add(code.mul(line, n), column)
        with code.loop(SIZE(0), levels, carried=[code.read(total, at, _SPAN, mask)]) as (level, untouched):
            code.write(untouched[0], memory, place(level, SIZE(0)))
            untouched[0] = code.fadd(untouched[0], untouched[0])
        end = code.entry(starts, line, 1)
        with code.loop(code.entry(starts, line), end, carried=[SIZE(0), untouched[0]]) as (entry, state):
            # A value climbs to the level at which the next member's subtree is its sibling. The last reaches the root.
            following = code.least(code.add(entry, SIZE(1)), code.sub(end, SIZE(1)))
            differing = code.xor(code.entry(members, entry), code.entry(members, following))
            highest = code.sub(SIZE(63), code.ctlz(differing, ir.IntType(1)(0)))
            target = code.select(code.icmp_signed("==", following, entry), levels, highest)
            value = code.read(values, code.add(code.mul(entry, n), column), _SPAN, mask)
            with code.loop(SIZE(0), target, carried=[value]) as (level, value):
                sibling = code.read(memory, place(level, code.and_(code.lshr(state[0], level), SIZE(1))), _SPAN)
                value[0] = code.fadd(sibling, value[0])
            code.write(value[0], memory, place(target, SIZE(1)))
            state[:] = code.shl(code.or_(code.lshr(state[0], target), SIZE(1)), target), value[0]
        for lane in range(0, _SPAN, LANES):
            part = code.shuffle(state[1], state[1], range(lane, lane + LANES))
            inside = code.mask(code.sub(code.sub(stop, column), SIZE(lane)), LANES)
            code.write(part, total, code.add(at, SIZE(lane)), inside)
    return code.compile()
