"""What one run leaves: for each point, iteration and replica a digest and four statistics, and some values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import xxhash

from ipusim.engine.rows import Rows, Sharing
from ipusim.engine.team import Team
from ipusim.ops.transfer import HostLoad
from ipusim.pool import map_shares
from ipusim.types import carrier
from poprep.tracing.points import Point

STATISTICS = ("mean", "root mean square", "least element", "greatest element")
SUMMARY_BYTES = 8 + 4 * len(STATISTICS)
_PIECE = 1 << 16  # Each piece is read five times, so it should stay in cache.


class Sample(NamedTuple):
    """Some iterations of one point. Each array starts with the axes (replicas, iterations)."""

    point: Point
    digests: np.ndarray
    """0 where a replica did not run the op."""
    statistics: np.ndarray
    values: np.ndarray | None


@dataclass(eq=False)
class Record:
    """Each array has a row for each replica, along which the points lie in order."""

    run: int
    points: Sequence[Point]
    digests: np.ndarray
    statistics: np.ndarray
    values: np.ndarray | None
    """Their bytes, or None once later runs have needed the room."""

    @staticmethod
    def empty(run: int, points: Sequence[Point], replicas: int) -> Record:
        count, size = sum(x.recorded for x in points), sum(map(_kept_bytes, points))
        statistics = np.zeros((replicas, count, len(STATISTICS)), np.float32)
        return Record(run, points, np.zeros((replicas, count), np.uint64), statistics, np.zeros((replicas, size), "u1"))

    @property
    def replicas(self) -> int:
        return len(self.digests)

    def sample(self, number: int, iterations: slice = slice(None)) -> Sample:
        point, (first, offset) = self.points[number], self._offsets[number]
        own, values = slice(first, first + point.recorded), None
        if point.has_values and self.values is not None:
            raw = self.values[:, offset : offset + point.nbytes * point.recorded]
            values = raw.view(carrier(point.dtype)).reshape(self.replicas, point.recorded, *point.shape)[:, iterations]
        return Sample(point, self.digests[:, own][:, iterations], self.statistics[:, own][:, iterations], values)

    def sharing(self, number: int) -> Sharing:
        """Which replicas are equal at a recorded point, in all its iterations."""
        digests = self.sample(number).digests
        return Sharing.of(digests if digests.shape[1] > 1 else digests[:, 0])

    def add(self, number: int, value: Rows, iteration: Rows, team: Team) -> None:
        """Note a team's value. Teams that run at the same time have no replica in common."""
        if not 0 <= (index := int(iteration.data[0])) < self.points[number].recorded:
            return
        sample, data, row_of = self.sample(number), value.data, value.sharing.row_of
        digests, statistics = _summaries(data.reshape(len(data), data[0].size))
        sample.digests[team.replicas, index] = digests[row_of]
        sample.statistics[team.replicas, index] = statistics[row_of]
        if sample.values is not None:
            sample.values[team.replicas, index] = value.aligned(team.distinct)

    def micro_batch(self, time: int) -> int:
        """Count the micro-batches that have begun by then, from the input that is read most often."""
        return max([1, *(x.iterations_by(time) for x in self._inputs)])

    def earlier(self, number: int, time: int) -> Iterator[tuple[int, int]]:
        """Yield each point that this one reads at that time, with its latest iteration."""
        for other in self.points[number].reads:
            if other >= 0 and (count := self.points[other].iterations_by(time - 1)):
                yield other, count - 1

    @cached_property
    def _inputs(self) -> list[Point]:
        return [point for point in self.points if point.op == HostLoad.__name__]

    @cached_property
    def _offsets(self) -> list[tuple[int, int]]:
        summaries = accumulate((x.recorded for x in self.points), initial=0)
        return list(zip(summaries, accumulate(map(_kept_bytes, self.points), initial=0)))


def _kept_bytes(point: Point) -> int:
    """A multiple of 8, so that the next point's values are aligned."""
    return -(-point.nbytes * point.recorded * point.has_values // 8) * 8


def _summaries(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's digest and statistics, which depend on that row alone."""
    if not (size := rows.shape[1]):
        return np.ones(len(rows), np.uint64), np.zeros((len(rows), len(STATISTICS)))
    if size <= _PIECE:
        step = _PIECE // size
        digests, figures = _of_pieces([rows[first : first + step] for first in range(0, len(rows), step)])
    else:
        digests, figures = _of_pieces([row[None, i : i + _PIECE] for row in rows for i in range(0, size, _PIECE)])
        digests = np.array([xxhash.xxh3_64_intdigest(row.data) for row in digests.reshape(len(rows), -1)], np.uint64)
    total, squares, least, greatest = np.moveaxis(figures.reshape(len(rows), -1, 4), 2, 0)
    statistics = [total.sum(1) / size, np.sqrt(squares.sum(1) / size), least.min(1), greatest.max(1)]
    return digests | np.uint64(1), np.stack(statistics, 1)


def _of_pieces(pieces: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    digests, figures = zip(*chain(*map_shares(lambda share: list(map(_of_piece, share)), pieces)))
    return np.array(list(chain(*digests)), np.uint64), np.concatenate(figures)


def _of_piece(rows: np.ndarray) -> tuple[list[int], np.ndarray]:
    x = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
    figures = np.empty((len(rows), 4))
    figures[:, 0], figures[:, 1], figures[:, 2], figures[:, 3] = (
        np.einsum("ij->i", x),
        np.vecdot(x, x),
        x.min(1),
        x.max(1),
    )
    if np.isnan(figures[:, 2].min()):  # A NaN's sign and payload may depend on the layout.
        rows = np.where(np.isnan(rows), rows.dtype.type(np.nan), rows)
    return [xxhash.xxh3_64_intdigest(row.data) for row in rows.view(np.uint8)], figures
