"""Telling whether two samples of one op agree, on the same replicas or on different numbers of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ipusim.errors import popart_exception
from poprep.tracing.record import STATISTICS, Sample
from poprep_collectives.layout import divisors

_COLLECTIVES = ("AllReduce", "ReduceScatter", "AllGather")


class Mismatch(NamedTuple):
    replicas: np.ndarray
    quantity: str
    """What `values` are, as in "element [3, 5] on replica 2"."""
    values: tuple[float, float]


Verdict = Mismatch | Literal["agree", "unknown"]


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        if not (self.rtol >= 0 and self.atol >= 0):
            raise popart_exception(f"A tolerance must be 0 or more, but rtol is {self.rtol} and atol is {self.atol}.")

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)

    def excess(self, a: np.ndarray, b: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
        """Return how far each pair is beyond the tolerance: 0 if it is within, and infinity if only one is finite."""
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        with np.errstate(all="ignore"):
            gap = np.abs(a - b)
            beyond = np.where(np.isfinite(gap), np.fmax(gap - self.atol - self.rtol * scale, 0), np.inf)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, beyond)


def is_alike(a: Sample, b: Sample) -> bool:
    """Tell whether each replica's value in one can be held against the same replica's in the other."""
    return a.digests.shape == b.digests.shape and math.prod(a.point.shape) == math.prod(b.point.shape)


def compare(a: Sample, b: Sample, tolerance: Tolerance) -> Verdict:
    if not (a.digests.size and b.digests.size):
        return "unknown"
    return _replica_by_replica(a, b, tolerance) if is_alike(a, b) else _pooled(a, b, tolerance)


def _replica_by_replica(a: Sample, b: Sample, tolerance: Tolerance) -> Verdict:
    """Without values, only what their agreement implies can be checked: that the statistics agree."""
    if not (unequal := (a.digests != b.digests).any(1)).any():
        return "agree"
    if (absent := ((a.digests == 0) != (b.digests == 0)).any(1)).any():
        replica = int(absent.argmax())
        counts = (int(np.count_nonzero(x.digests[replica])) for x in (a, b))
        return Mismatch(np.flatnonzero(absent), f"the number of times that replica {replica} runs it", tuple(counts))  # type: ignore[arg-type]
    has_values = a.values is not None and b.values is not None
    x, y = (np.asarray(s.values if has_values else s.statistics).reshape(*s.digests.shape, -1) for s in (a, b))
    excess = tolerance.excess(x, y, np.abs(y) if has_values else _scales(y))
    if not (differs := excess.any((1, 2)) if tolerance else unequal).any():
        return "agree"
    replica = int(differs.argmax())
    iteration, index = np.unravel_index(excess[replica].argmax(), excess.shape[1:])
    quantity = _element(int(index), b) if has_values else f"the {STATISTICS[index]}"
    values = x[replica, iteration, index].item(), y[replica, iteration, index].item()
    return Mismatch(np.flatnonzero(differs), f"{quantity} on replica {replica}", values)


def _pooled(a: Sample, b: Sample, tolerance: Tolerance) -> Verdict:
    """The rows of the finer side may be pieces of the other's tensor, copies of it, or terms of its sum or mean.

    A gradient may also be scaled, since each replica averages its loss over its own samples.
    """
    fine, coarse = (a, b) if a.digests.size > b.digests.size else (b, a)
    factors, point = divisors(fine.digests.size), fine.point
    is_scaled = point.site.part != "forward" and not point.result
    scales = [*factors, *(1 / x for x in factors)] if is_scaled else [1]
    is_uniform = all((x.digests == x.digests.flat[0]).all() for x in (a, b))
    may_be_terms = not (is_uniform or point.variable or point.op in _COLLECTIVES)
    multiples = [*scales, *factors] if may_be_terms else scales
    everyone, figures = np.arange(len(b.digests)), [_figures(x) for x in (fine, coarse)]

    def agree(x: np.ndarray, y: np.ndarray, scale: np.ndarray | float, by: Sequence[float]) -> bool:
        return any(not tolerance.excess(x * factor, y, scale).any() for factor in by)

    is_whole = is_uniform and point.shape == coarse.point.shape and a.values is not None and b.values is not None
    if not is_whole and agree(figures[0], figures[1], figures[1][[1, 1, 2]], scales):
        return "agree"
    if (
        point.shape == coarse.point.shape
        and a.values is not None
        and b.values is not None
        and (may_be_terms or is_whole)
    ):
        x, y = (np.mean(np.asarray(s.values), (0, 1), np.float64).reshape(-1) for s in (fine, coarse))
        if agree(x, y, np.fmax(np.abs(y), figures[1][1]), multiples):
            return "agree"
        index = int(tolerance.excess(x, y, np.abs(y)).argmax())
        values = (x[index], y[index]) if fine is a else (y[index], x[index])
        return Mismatch(everyone, f"{_element(index, b)}, averaged over the replicas,", values)
    if may_be_terms and agree(figures[0][0], figures[1][0], figures[1][1], multiples):
        return "unknown"
    x, y = figures if fine is a else figures[::-1]
    index = int(tolerance.excess(x, y, y[[1, 1, 2]]).argmax())
    quantity = ("mean", "root mean square", "largest magnitude")[index]
    return Mismatch(everyone, f"the {quantity} over all replicas", (x[index], y[index]))


def _figures(sample: Sample) -> np.ndarray:
    """Return the mean, the root mean square and the largest magnitude of all rows. They do not depend on the cut."""
    rows, filled = sample.statistics[sample.digests != 0].astype(np.float64), sample.point.filled
    with np.errstate(all="ignore"):
        mean, square = rows[:, :2].T
        count = max(len(rows), 1) * filled
        return np.array([mean.sum() / count, np.sqrt(square @ square / count), np.abs(rows[:, 2:]).max(initial=0)])


def _scales(statistics: np.ndarray) -> np.ndarray:
    """If all elements agree, a mean differs by at most rtol times the root mean square."""
    return np.abs(statistics[..., [1, 1, 2, 3]])


def _element(index: int, sample: Sample) -> str:
    shape = sample.point.shape
    return f"element {[int(x) for x in np.unravel_index(index, shape)]}" if shape else "the value"
