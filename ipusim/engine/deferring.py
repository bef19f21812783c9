"""Running the ops that `passes.deferral` has chosen: each adds to a formula of terms, and computes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ipusim.engine.deferred import Deferred, matrices_of
from ipusim.engine.invoking import Kernel
from ipusim.engine.rows import Rows, Sharing
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.formats import Overflow
from ipusim.kernels import DEPTH, terms
from ipusim.kernels.terms import Dense, Formula, Matrices, Product, Scattered, Stacked, Term, TermRows
from ipusim.ops.elementwise import Add
from ipusim.ops.gather import Addressed
from ipusim.ops.grouped_products import GroupedOuterProduct, run_bounds
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Transpose
from ipusim.passes.chains import CompiledChain
from ipusim.program import Instruction
from ipusim.state import Numerics
from ipusim.types import FLOAT32, Shape

MOST_STEPS = 200  # Terms are walked recursively.

_Builder = Callable[[Instruction, list[Rows], Sharing, Overflow], Matrices | None]
"""Returns None if the op has to be computed after all."""


def deferring(instruction: Instruction, numerics: Numerics) -> Performer:
    """A formula that has grown as large as its result is computed, so a long accumulation needs bounded memory."""
    build = next((build for kind, build in _BUILDERS.items() if isinstance(instruction.op, kind)), _copy)
    compute, result = Kernel(instruction, numerics), instruction.outputs[0].type

    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        sharing = reduce(Sharing.join, [x.sharing for x in arguments])
        if (matrices := build(instruction, arguments, sharing, numerics.overflow)) is None:
            return compute(arguments, team, runtime)
        value = Deferred(matrices, result.shape, sharing)
        is_full = any(term.floats > result.size or term.steps > MOST_STEPS for term in matrices.terms)
        return [Rows(value.data, sharing) if is_full or sharing.count == 1 < team.size else value]

    return perform


def _product(instruction: Instruction, arguments: list[Rows], sharing: Sharing, overflow: Overflow) -> Matrices:
    op, (a, b), count = instruction.op, arguments, sharing.count
    assert isinstance(op, MatMul)
    left, right = op.oriented(*(data.reshape(-1, *data.shape[-2:]) for data in (a.data, b.data)))
    factors = [(np.ascontiguousarray(left.mT), _rows(a, sharing)), (np.ascontiguousarray(right), _rows(b, sharing))]
    starts = range(0, right.shape[1], DEPTH)
    lefts, rights = ([TermRows(Dense(data[:, k : k + DEPTH]), rows) for k in starts] for data, rows in factors)
    runs: list[Term] = list(map(Product, lefts, rights))
    total = reduce(lambda *pair: Formula(Add.formula, [TermRows(x, np.arange(count)) for x in pair]), runs)
    total = terms.rounded(total, count, instruction.outputs[0].dtype, overflow)
    return Matrices.of(total, (left.shape[1], right.shape[2]), count)


def _stacked(instruction: Instruction, arguments: list[Rows], sharing: Sharing, overflow: Overflow) -> Matrices:
    (*factors, ends), (runs, m, n) = arguments, instruction.outputs[0].shape
    left, right = (TermRows(Dense(x.data), _rows(x, sharing)) for x in factors)
    term = Stacked(Product(left, right), run_bounds(ends.data, instruction.inputs[0].shape[0])[_rows(ends, sharing)])
    rounded = terms.rounded(term, sharing.count, instruction.outputs[0].dtype, overflow)
    return Matrices.of(rounded, (runs * m, n), sharing.count)


def _scatter(instruction: Instruction, arguments: list[Rows], sharing: Sharing, overflow: Overflow) -> Matrices:
    op, (*base, indices, updates), result = instruction.op, arguments, instruction.outputs[0]
    assert isinstance(op, Addressed)
    m, n = math.prod(result.shape[: op.axis + 1]), math.prod(result.shape[op.axis + 1 :])
    lines, inside = op.lines((sharing.count, *result.shape), indices.aligned(sharing))
    lines = (lines % m if inside is None else np.where(inside, lines % m, -1)).reshape(sharing.count, -1)
    vectors = updates.data.reshape(updates.sharing.count, -1, n)
    addresses = terms.line_addresses(vectors, _rows(updates, sharing))

    def scattered(operands: Sequence[TermRows], rows: np.ndarray | slice) -> Term:
        term = Scattered(operands[0] if operands else None, lines[rows], addresses[rows], vectors, n)
        return terms.rounded(term, len(term.lines), result.dtype, overflow)

    return _combined([matrices_of(x, (m, n)).select(_rows(x, sharing)) for x in base], (m, n), sharing, scattered)


def _chain(instruction: Instruction, arguments: list[Rows], sharing: Sharing, overflow: Overflow) -> Matrices | None:
    op = instruction.op
    assert isinstance(op, CompiledChain)
    size = math.prod(op.shape)
    shapes = (x.matrices.shape for x in arguments if isinstance(x, Deferred) and math.prod(x.shape) == size)
    if (shape := next(shapes, None)) is None:
        return None
    operands = []
    forgotten = {old for old, factor in op.decayed if not arguments[factor].data.any()}
    for index, (slot, x) in enumerate(zip(instruction.inputs, arguments)):
        own = _as_matrix(slot.shape, op.shape, shape)
        if index in forgotten:  # Its factor is 0, so drop this operand and free its terms.
            x, own = Rows.of(np.zeros(1, FLOAT32), sharing.replicas), (1, 1)
        if own is None:
            return None
        matrices = matrices_of(x if own == shape else Rows(x.data.copy(), x.sharing), own)
        operands.append(matrices.select(_rows(x, sharing)))
    return _combined(
        operands, shape, sharing, lambda picks, _: Formula(op.formula, picks, rounds=op.rounds, is_linear=op.is_linear)
    )


def _transpose(instruction: Instruction, arguments: list[Rows], sharing: Sharing, _: Overflow) -> Matrices | None:
    (x,) = arguments
    if not isinstance(x, Deferred) or x.shape != x.matrices.shape:
        return None
    turned = [term for term in map(terms.transposed, x.matrices.terms) if term]
    return (
        x.matrices._replace(shape=x.matrices.shape[::-1], terms=turned)
        if len(turned) == len(x.matrices.terms)
        else None
    )


def _copy(instruction: Instruction, arguments: list[Rows], sharing: Sharing, _: Overflow) -> Matrices | None:
    return arguments[0].matrices if isinstance(arguments[0], Deferred) else None


_BUILDERS: dict[type, _Builder] = {
    MatMul: _product,
    GroupedOuterProduct: _stacked,
    Addressed: _scatter,
    CompiledChain: _chain,
    Transpose: _transpose,
}


def _rows(value: Rows, finer: Sharing) -> np.ndarray:
    return value.sharing.row_of[finer.first]


def _combined(
    operands: list[Matrices],
    shape: tuple[int, int],
    sharing: Sharing,
    make: Callable[[Sequence[TermRows], np.ndarray | slice], Term],
) -> Matrices:
    """Call `make` for each set of rows in which every operand is one term."""
    if all(len(x.terms) == 1 for x in operands):
        return Matrices.of(make([TermRows(x.terms[0], x.rows) for x in operands], slice(None)), shape, sharing.count)
    kinds, made = Sharing.of(np.stack([x.which for x in operands], axis=1)), []
    rows = np.empty(sharing.count, np.intp)
    for kind, first in enumerate(kinds.first):
        own = np.flatnonzero(kinds.row_of == kind)
        rows[own] = np.arange(len(own))
        made.append(make([TermRows(x.terms[x.which[first]], x.rows[own]) for x in operands], own))
    return Matrices(shape, made, kinds.row_of, rows)


def _as_matrix(operand: Shape, result: Shape, matrix: tuple[int, int]) -> tuple[int, int] | None:
    """Return the shape with which an operand broadcasts to the result, when that is taken as `matrix`."""
    operand, size = (1,) * (len(result) - len(operand)) + operand, math.prod(operand)
    if size in (1, math.prod(result)):
        return matrix if size > 1 else (1, 1)
    for axis in (axis for axis in range(len(result) + 1) if math.prod(result[:axis]) == matrix[0]):
        if operand[:axis] == result[:axis] and size == matrix[0]:
            return size, 1
        if operand[axis:] == result[axis:] and size == matrix[1]:
            return 1, size
    return None
