"""A matrix for each replica, written as a formula of terms that are far smaller than it.

A weight's gradient is such a matrix: a product with a short inner axis, a few scattered rows, or a running sum of
those. `term_tables` computes the formulas a tile at a time, with the bits that whole matrices would have had.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ipusim.formats import Overflow
from ipusim.types import FORMATS


class Term:
    """One matrix for each of its rows, where a row stands for a replica."""

    floats = 0
    """How much memory one row keeps alive."""
    depth = 0
    """The lengths of the inner axes of its products, added up."""
    steps = 1
    """The number of terms in it."""
    rounds = False
    """It rounds to a narrow format somewhere."""
    is_linear = True
    sections = 1
    """It must be computed in this many equal parts, one below the other (see `section_of`)."""


class TermRows(NamedTuple):
    """Some rows of a term, in any order and with repeats."""

    term: Term
    rows: np.ndarray


class Dense(Term):
    """Values in memory: a C-ordered (rows, m, n), where m and n may be 1 and then broadcast."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data


class Product(Term):
    """`left.T @ right`, for factors of (rows, k, m) and (rows, k, n) whose last axis is contiguous."""

    def __init__(self, left: TermRows, right: TermRows, spans: np.ndarray | None = None) -> None:
        """`spans` has, for each row, the start and the stop of the part of k that counts."""
        self.left, self.right, self.spans = left, right, spans
        (_, self.depth, m), (_, _, n) = (data_of(x.term).shape for x in (left, right))
        self.floats = self.depth * (m + n)


class Stacked(Term):
    """Products one below the other, each over its own part of k: the gradient of a mixture's experts."""

    def __init__(self, whole: Product, bounds: np.ndarray) -> None:
        """`bounds` is (rows, products + 1)."""
        self.whole, self.bounds, self.sections = whole, bounds, bounds.shape[1] - 1
        self.floats, self.depth = whole.floats, -(-whole.depth // self.sections)


class Scattered(Term):
    """`base`, or zeros, to whose lines some vectors are added in order."""

    def __init__(self, base: TermRows | None, lines: np.ndarray, addresses: np.ndarray, owner: Any, width: int) -> None:
        """`lines` and `addresses` are (rows, vectors). Line -1 is skipped. `owner` keeps the vectors alive."""
        self.base, self.lines, self.addresses, self.owner = base, lines, addresses, owner
        self.floats = lines.shape[1] * width
        if base:
            self.floats, self.depth, self.steps = self.floats + base.term.floats, base.term.depth, base.term.steps + 1
            self.rounds, self.is_linear = base.term.rounds, base.term.is_linear
            self.sections = base.term.sections


class Formula(Term):
    """An elementwise function of `lanes.Lanes`, applied to other terms."""

    def __init__(
        self,
        function: Callable[..., Any],
        operands: Sequence[TermRows],
        *,
        rounds: bool = False,
        is_linear: bool = True,
    ) -> None:
        """`is_linear` promises that an operand or a rounding that is not finite gives a result that is not."""
        self.function, self.operands = function, operands
        self.rounds = rounds or any(x.term.rounds for x in operands)
        self.is_linear = is_linear and all(x.term.is_linear for x in operands)
        self.floats = sum(x.term.floats for x in operands)
        self.depth = sum(x.term.depth for x in operands)
        self.sections = math.lcm(*(x.term.sections for x in operands))
        self.steps = 1 + sum(x.term.steps for x in operands if not isinstance(x.term, Dense))


class Matrices(NamedTuple):
    """Matrices of one shape. Number i is row `rows[i]` of `terms[which[i]]`."""

    shape: tuple[int, int]
    terms: Sequence[Term]
    which: np.ndarray
    rows: np.ndarray

    @staticmethod
    def of(term: Term, shape: tuple[int, int], count: int) -> Matrices:
        return Matrices(shape, [term], np.zeros(count, np.intp), np.arange(count))

    @staticmethod
    def joined(parts: Sequence[Matrices]) -> Matrices:
        starts = np.cumsum([0, *(len(part.terms) for part in parts)])
        which = np.concatenate([part.which + start for part, start in zip(parts, starts)])
        terms = [term for part in parts for term in part.terms]
        return Matrices(parts[0].shape, terms, which, np.concatenate([part.rows for part in parts]))

    def select(self, numbers: np.ndarray | slice) -> Matrices:
        """Terms that are no longer used are dropped."""
        which, terms = self.which[numbers], self.terms
        if len(terms) > 1:
            used, which = np.unique(which, return_inverse=True)
            terms = [terms[index] for index in used]
        return Matrices(self.shape, terms, which, self.rows[numbers])

    def by_term(self) -> list[tuple[TermRows, np.ndarray]]:
        """Each term's rows, and the numbers of the matrices that they are."""
        numbers = [np.flatnonzero(self.which == index) for index in range(len(self.terms))]
        return [(TermRows(term, self.rows[own]), own) for term, own in zip(self.terms, numbers)]


def data_of(term: Term) -> np.ndarray:
    assert isinstance(term, Dense)
    return term.data


def line_addresses(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The address of `array[row, i]`, for each of `rows` and each i."""
    return array.ctypes.data + rows[:, None] * array.strides[0] + np.arange(array.shape[1]) * array.strides[1]


def parts_of(term: Term) -> Sequence[TermRows]:
    if isinstance(term, Stacked):
        return parts_of(term.whole)
    if isinstance(term, Product):
        return term.left, term.right
    if isinstance(term, Scattered):
        return [term.base] if term.base else []
    return term.operands if isinstance(term, Formula) else []


def section_of(term: Term, top: int, bottom: int) -> Term:
    """Return some lines of the term's matrices. They must lie within one product of each `Stacked` in it."""
    if isinstance(term, Dense):
        return Dense(term.data[:, top:bottom]) if term.data.shape[1] > 1 else term
    if isinstance(term, Stacked):
        number, first = divmod(top, data_of(term.whole.left.term).shape[2])
        own = Product(term.whole.left, term.whole.right, term.bounds[:, number : number + 2])
        return section_of(own, first, first + bottom - top)
    if isinstance(term, Product):
        return Product(
            TermRows(Dense(data_of(term.left.term)[..., top:bottom]), term.left.rows), term.right, term.spans
        )
    parts = [TermRows(section_of(x.term, top, bottom), x.rows) for x in parts_of(term)]
    if isinstance(term, Scattered):
        lines = np.where((top <= term.lines) & (term.lines < bottom), term.lines - top, -1)
        return Scattered(parts[0] if parts else None, lines, term.addresses, term.owner, 0)
    assert isinstance(term, Formula)
    return Formula(term.function, parts, rounds=term.rounds, is_linear=term.is_linear)


def transposed(term: Term) -> Term | None:
    """Return None if the term has scattered lines or stacked products."""
    if isinstance(term, Dense):
        return Dense(np.ascontiguousarray(term.data.mT))
    if isinstance(term, Product):
        return Product(term.right, term.left)
    if not isinstance(term, Formula):
        return None
    operands = []
    for operand, rows in term.operands:
        if (turned := transposed(operand)) is None:
            return None
        operands.append(TermRows(turned, rows))
    return Formula(term.function, operands, rounds=term.rounds, is_linear=term.is_linear)


def rounded(term: Term, count: int, dtype: np.dtype, overflow: Overflow) -> Term:
    """Round a term of `count` rows to the nearest values of `dtype`."""
    if dtype not in FORMATS:
        return term
    return Formula(_rounding(dtype, overflow), [TermRows(term, np.arange(count))], rounds=True)


@cache
def _rounding(dtype: np.dtype, overflow: Overflow) -> Callable[[Any], Any]:
    return lambda x: x.rounded(dtype, overflow)


def unchanged(x: Any) -> Any:
    return x
