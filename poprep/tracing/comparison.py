"""The first difference between two traces.

The two programs' points are paired as `diff` pairs lines. The earliest pair that differs is only where the mistake
shows, so the search goes back from there, through ops that one program lacks, to the last values that agreed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from ipusim.errors import popart_exception
from poprep.tracing.matching import Mismatch, Tolerance, Verdict, compare, is_alike
from poprep.tracing.points import VARIABLE, Place, Point, spelled
from poprep.tracing.record import Record, Sample


@dataclass(frozen=True)
class Difference(Place):
    """Print it for the whole story."""

    only_in: str | None
    """"a" or "b" if the other program lacks the op. The values are then those of the next op that both have."""
    quantity: str
    """What `values` are, as in "element [3, 5] on replica 2"."""
    values: tuple[float, float]
    """In the first trace and in the second."""
    seen_at: str
    """The op whose values those are, if it is another one."""

    def __str__(self) -> str:
        lacking = [f"Only the {'first' if self.only_in == 'a' else 'second'} trace has this op."] * bool(self.only_in)
        shown = [f"It shows in {self.seen_at}."] * bool(self.seen_at)
        a, b = self.values
        values = f"{self.quantity} is {a:.9g} against {b:.9g}" if a != b else "the bits differ, but not the statistics"
        return self._text("The first difference is", *lacking, *shown, f"On {spelled(self.replicas)}: {values}.")

    __repr__ = __str__


def paired_runs(ours: list[Record], theirs: list[Record], tolerance: Tolerance) -> Iterator[Pairing]:
    """Runs are paired by their numbers if one trace has all of the other's, and otherwise in order."""
    a, b = ({x.run for x in records} for records in (ours, theirs))
    if a <= b or b <= a:
        ours, theirs = ([x for x in records if x.run in a & b] for records in (ours, theirs))
    known: dict[tuple[int, int], dict[int, int]] = {}
    for first, second in zip(ours, theirs):
        if (key := (id(first.points), id(second.points))) not in known:
            known[key] = _align(first.points, second.points)
        yield Pairing(first, second, known[key], tolerance)


_Event = tuple[int, int]
"""A point's number, and one of its iterations."""
_Walk = dict[_Event, Verdict | None]
"""From a value that differs back to those that agree, each one's verdict, or None if it has no partner."""


class _Suspect(NamedTuple):
    time: int
    number: int
    mismatch: Mismatch | None
    """None for an op that the other program lacks, or that was not recorded."""


class Pairing:
    """One run of each trace. Side 0 is the first trace."""

    def __init__(self, a: Record, b: Record, pairs: dict[int, int], tolerance: Tolerance) -> None:
        self.records, self.tolerance = (a, b), tolerance
        self.partners = pairs, {theirs: ours for ours, theirs in pairs.items()}
        micro_batches = [x.micro_batch(2**200) for x in self.records]
        self.is_recut = a.replicas != b.replicas or micro_batches[0] != micro_batches[1]
        """The batch is cut differently, so many values in between are not meant to be equal."""
        if a.replicas != b.replicas and not tolerance:
            raise popart_exception(
                f"The traces have {a.replicas} and {b.replicas} replicas, which round differently. Give a tolerance, "
                "such as rtol=1e-4 and atol=1e-6."
            )
        if not any(a.points[x].recorded and b.points[y].recorded for x, y in pairs.items()):
            raise popart_exception(
                "The traces have no recorded op in common. Trace the same model, with the same `only`."
            )

    def verdict(self, side: int, number: int, iteration: int) -> Verdict:
        """Compare a point that has a partner. If they run different numbers of times, several iterations are pooled."""
        numbers = (number, self.partners[0][number]) if side == 0 else (self.partners[1][number], number)
        counts = [record.points[x].iterations for record, x in zip(self.records, numbers)]
        parts = math.gcd(*counts) or 1
        part = iteration * parts // counts[side]
        spans = [slice(part * count // parts, (part + 1) * count // parts) for count in counts]
        if any(span.stop > record.points[x].recorded for span, record, x in zip(spans, self.records, numbers)):
            return "unknown"
        a, b = (record.sample(x, span) for record, x, span in zip(self.records, numbers, spans))
        return compare(a, b, self.tolerance)

    def first_difference(self) -> Difference | None:
        if not (shown := self._first_mismatch()):
            return None
        time, number, iteration, mismatch = shown
        own, other = self.records[1].points[number], self.records[0].points[self.partners[1][number]]
        partner = self.partners[1][number], max((iteration + 1) * other.iterations // own.iterations - 1, 0)
        walks = self._walk(0, partner), self._walk(1, (number, iteration))
        first = [min(self._suspects(side, walks), default=None, key=lambda x: x.time) for side in (0, 1)]
        lacks_partner = [bool(x and x.number not in partners) for x, partners in zip(first, self.partners)]
        side = 0 if lacks_partner == [True, False] else 1
        time, blamed, own_mismatch = first[side] or (time, number, mismatch)
        record, point = self.records[side], self.records[side].points[blamed]
        replicas, quantity, values = own_mismatch or mismatch
        place = record.run, record.micro_batch(time), point.op, point.site, point.code, tuple(replicas.tolist())
        seen_at = "" if own_mismatch else own.site.describe(own.op)
        return Difference(*place, "ab"[side] if lacks_partner[side] else None, quantity, values, seen_at)

    def _first_mismatch(self) -> tuple[int, int, int, Mismatch] | None:
        """Return the time, the point and the iteration in the second trace."""
        (a, b), found = self.records, None
        for number, partner in self.partners[1].items():
            point = b.points[number]
            if self.is_recut and not (point.result and a.points[partner].result):
                continue
            ours, theirs = a.sample(partner), b.sample(number)
            unequal = (
                (ours.digests != theirs.digests).any(0) if is_alike(ours, theirs) else np.ones(point.recorded, bool)
            )
            for iteration in np.flatnonzero(unequal).tolist():
                if found and point.time(iteration) > found[0]:
                    break
                if isinstance(verdict := self.verdict(1, number, iteration), Mismatch):
                    found = point.time(iteration), number, iteration, verdict
        return found

    def _walk(self, side: int, start: _Event) -> _Walk:
        record, pending = self.records[side], [start]
        verdicts: _Walk = {}
        while pending:
            if (event := pending.pop()) not in verdicts:
                verdicts[event] = self.verdict(side, *event) if event[0] in self.partners[side] else None
                if verdicts[event] != "agree":
                    pending += record.earlier(event[0], record.points[event[0]].time(event[1]))
        return verdicts

    def _suspects(self, side: int, walks: tuple[_Walk, _Walk]) -> Iterator[_Suspect]:
        record, other, pending = self.records[side], self.records[1 - side], [next(iter(walks[side]))]
        theirs, seen = [self._sample(other, *event) for event in walks[1 - side]], set(pending)
        while pending:
            number, iteration = event = pending.pop()
            point, verdict = record.points[number], walks[side][event]
            if verdict is None and point.op == VARIABLE and not point.result:  # Its first reader has a line to blame.
                continue
            verdict = verdict or self._unpaired_verdict(side, self._sample(record, *event), theirs)
            if verdict == "agree":
                continue
            time = point.time(iteration)
            if verdict != "unknown":
                yield _Suspect(time, number, verdict)
            elif not self.is_recut and point.attributes != other.points[self.partners[side][number]].attributes:
                yield _Suspect(time, number, None)
            pending += (new := set(record.earlier(number, time)) - seen)
            seen |= new

    def _unpaired_verdict(self, side: int, ours: Sample, theirs: list[Sample]) -> Verdict | None:
        """An op that one program lacks is cleared if it leaves a value that the other has, as a reshape would."""
        pairs = ((x, ours) if side else (ours, x) for x in theirs if self.is_recut or is_alike(ours, x))
        found = {verdict for a, b in pairs if isinstance(verdict := compare(a, b, self.tolerance), str)}
        return "agree" if "agree" in found else "unknown" if found and self.is_recut else None

    def _sample(self, record: Record, number: int, iteration: int) -> Sample:
        return record.sample(number, slice(None) if self.is_recut else slice(iteration, iteration + 1))


def _align(a: Sequence[Point], b: Sequence[Point]) -> dict[int, int]:
    """Pair variables and outputs by name, then ops by their line's text, and those in between ever more loosely."""

    def by_name(points: Sequence[Point]) -> dict[tuple[str, str], list[int]]:
        named = defaultdict(list)
        for number, point in ((number, x) for number, x in enumerate(points) if x.result or x.variable):
            named[point.result, point.variable].append(number)
        return named

    def kind(point: Point) -> tuple[str, ...]:
        return point.op, point.site.name, point.site.module, point.site.part

    def pair(left: Sequence[int], right: Sequence[int], keys: Sequence[Callable[[Point], Hashable]]) -> None:
        if not (keys and left and right):
            return
        texts = [keys[0](a[x]) for x in left], [keys[0](b[y]) for y in right]
        whole = [("equal", 0, len(left), 0, len(right))] if texts[0] == texts[1] else None
        for tag, i, j, k, m in whole or SequenceMatcher(None, *texts, autojunk=False).get_opcodes():
            if tag == "equal":
                pairs.update(zip(left[i:j], right[k:m]))
            else:
                pair(left[i:j], right[k:m], keys[1:])

    theirs = by_name(b)
    pairs = {
        x: y for key, ours in by_name(a).items() if len(ours) == len(theirs[key]) for x, y in zip(ours, theirs[key])
    }
    taken = set(pairs.values())
    left = [x for x, point in enumerate(a) if x not in pairs and (point.op != VARIABLE or point.result)]
    right = [y for y, point in enumerate(b) if y not in taken and (point.op != VARIABLE or point.result)]
    pair(
        left, right, [lambda x: (kind(x), x.code), kind, lambda x: (kind(x)[1:], x.code), lambda x: (x.op, x.site.part)]
    )
    return pairs
