"""The trace that users hold."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.engine.rows import Sharing
from ipusim.errors import popart_exception
from ipusim.formats import from_carrier
from poprep.compiler.reserved import GRADIENT
from poprep.files.atomic import FileName, local_path, write_text
from poprep.job.distribution import job_distribution, spreads
from poprep.job.together import jointly
from poprep.reports.wording import counted, size
from poprep.tracing.comparison import Difference, paired_runs
from poprep.tracing.findings import Finding, first_nan
from poprep.tracing.matching import Tolerance
from poprep.tracing.mistakes import likely_mistakes
from poprep.tracing.outline import Outline
from poprep.tracing.page import differences_page, groups_page
from poprep.tracing.record import Record, Sample


class Trace:
    """The runs that `poprep.trace` has recorded. In a job every rank has all replicas' results.

    A name is a tensor's id, a PopXL tensor, the path of a PyTorch module, or a PopXL name scope. A module gives its
    first output, a name scope its last op's, and a variable its value after the run. "Gradient___" before a name gives
    each replica's own gradient of that.
    """

    def __init__(self, records: list[Record] | None = None, findings: list[Finding] | None = None) -> None:
        self._records = records or []
        self._outlines: list[Outline] = []
        self._findings = findings

    @property
    def runs(self) -> list[int]:
        """The numbers of the recorded runs. Those of a `with` block count from 1."""
        return [record.run for record in self._records]

    def names(self) -> list[str]:
        """Return the names that have a recorded result, in the order of the program."""
        return list(
            dict.fromkeys(name for x in self._records for point in x.points if point.recorded for name in point.names)
        )

    def __getitem__(self, name: Any) -> np.ndarray:
        """Return the last value on every replica, as (replicas, ...)."""
        return self.value(name)

    def __contains__(self, name: Any) -> bool:
        return any(any(_occurrences(record, _text(name))) for record in self._records)

    def value(
        self, name: Any, *, run: int | None = None, micro_batch: int | None = None, call: int | None = None
    ) -> np.ndarray:
        """Return the value on every replica, as (replicas, ...). Raise KeyError if only its digest was kept.

        `call` chooses among several results of this name in one micro-batch. All three count from 1, and default to
        the last.
        """
        sample = self._find(name, run, micro_batch, call)
        if sample.values is None:
            needed = size(sample.point.nbytes * sample.point.recorded * len(sample.digests))
            raise KeyError(
                f"The values of {_text(name)!r} ({needed} in each run) were beyond the trace's budget. Trace with "
                f"only={_text(name)!r}, or with a larger budget_mb."
            )
        return from_carrier(sample.values[:, 0].copy(), sample.point.dtype)

    def gradient(self, name: Any, **when: int | None) -> np.ndarray:
        """Return each replica's own gradient of a tensor or a module's output, before any sum over replicas."""
        return self.value(GRADIENT + _text(name), **when)

    def groups(
        self, name: Any, *, run: int | None = None, micro_batch: int | None = None, call: int | None = None
    ) -> list[list[int]]:
        """Return the sets of replicas whose values have the same bits. This needs only digests."""
        sharing = Sharing.of(self._find(name, run, micro_batch, call).digests[:, 0])
        order = np.argsort(sharing.row_of, kind="stable")
        return [group.tolist() for group in np.split(order, np.cumsum(np.bincount(sharing.row_of))[:-1])]

    def findings(self) -> list[Finding]:
        """Return the likely mistakes of the first run that shows any, and the first NaN that reaches a result."""
        if self._findings is None:
            records = self.recorded()
            mistakes = next(filter(None, map(likely_mistakes, self._outlines, records)), [])
            nan = next(filter(None, map(first_nan, records)), None)
            self._findings = sorted([*mistakes, *([nan] if nan else [])], key=lambda x: x.run)
        return list(self._findings)

    def save(self, path: FileName) -> Path:
        """Write the trace to a file, for `first_difference`, `poprep diff` or `load_trace`. Return its path."""
        from poprep.tracing.trace_file import write_trace

        return _write(path, lambda: write_trace(path, self.recorded(), self.findings()))

    def to_html(
        self, path: FileName, against: Trace | FileName | None = None, rtol: float = 0, atol: float = 0
    ) -> Path:
        """Write a page of replicas against layers, with no script. Return its path.

        Replicas with equal values get one colour. With `against`, colours show where the two traces differ.
        """
        if against is None:
            text = groups_page(self.recorded(), self.findings())
        else:
            pairings = paired_runs(_as_trace(against).recorded(), self.recorded(), Tolerance(rtol, atol))
            text = differences_page(list(pairings))
        return _write(path, lambda: write_text(path, text, make_folders=True))

    def __repr__(self) -> str:
        replicas = counted(self._records[0].replicas, "replica") if self._records else "nothing"
        return f"<Trace of {counted(len(self._records), 'run')} on {replicas}>"

    def add(self, record: Record, outline: Outline, budget: float) -> None:
        """For `poprep.trace`: append a run. The newest runs keep their values, within `budget` bytes."""
        self._records.append(record)
        self._outlines.append(outline)
        self._findings = None
        for other in reversed(self._records):
            budget -= 0 if other.values is None else other.values.nbytes
            other.values = other.values if budget >= 0 or other is record else None

    def recorded(self) -> list[Record]:
        """For poprep's own use: return the runs' records. Raise if there are none."""
        if not self._records:
            raise popart_exception("The trace is empty. Run the session inside the `with poprep.trace(session)` block.")
        return self._records

    def _find(self, name: Any, run: int | None, micro_batch: int | None, call: int | None) -> Sample:
        name, records = _text(name), [x for x in self.recorded() if run in (None, x.run)]
        if not records:
            raise KeyError(f"The trace has no run {run}. It has {self.runs}.")
        for record in reversed(records):
            if found := sorted(_occurrences(record, name)):
                break
        else:
            raise KeyError(self._absence(name))
        wanted = record.micro_batch(found[-1][0]) if micro_batch is None else micro_batch
        chosen = [x for x in found if record.micro_batch(x[0]) == wanted]
        if not chosen or not (call is None or 1 <= call <= len(chosen)):
            raise KeyError(
                f"Micro-batch {wanted} of run {record.run} has {counted(len(chosen), 'result')} named {name!r}."
            )
        _, number, iteration = chosen[-1 if call is None else call - 1]
        return record.sample(number, slice(iteration, iteration + 1))

    def _absence(self, name: str) -> str:
        if any(name in point.names for record in self._records for point in record.points):
            return f"{name!r} was not recorded. Trace with only={name!r}, and a budget_mb that holds its values."
        similar = difflib.get_close_matches(name, self.names())
        hint = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else "trace.names() lists what it has."
        return f"The trace has no tensor or module {name!r}. {hint}"


def load_trace(path: FileName) -> Trace:
    """Return the trace in a file from `Trace.save` or `poprep trace`."""
    from poprep.tracing.trace_file import read_trace

    return Trace(*read_trace(path))


def first_difference(a: Trace | FileName, b: Trace | FileName, rtol: float = 0, atol: float = 0) -> Difference | None:
    """Return the first op at which two traces or their files differ, or None if the runs that both have agree.

    Elements agree if |a - b| <= atol + rtol * |b|; without a tolerance they need the same bits. The programs may differ
    by some ops, and in their ranks. With the same global batch and a tolerance, they may differ in their replicas.
    """
    pairings = paired_runs(_as_trace(a).recorded(), _as_trace(b).recorded(), Tolerance(rtol, atol))
    return next(filter(None, (x.first_difference() for x in pairings)), None)


def _as_trace(trace: Trace | FileName) -> Trace:
    return trace if isinstance(trace, Trace) else load_trace(trace)


def _text(name: Any) -> str:
    return name if isinstance(name, str) else name.id


def _occurrences(record: Record, name: str) -> Iterator[tuple[int, int, int]]:
    """Yield the time, the point and the iteration of each recorded result of this name."""
    points = record.points
    numbers = [number for number, point in enumerate(points) if name in point.names]
    if not numbers and name:
        numbers = [number for number, x in enumerate(points) if x.is_in(name) and x.site.part == "forward"][-1:]
    for number in numbers:
        for iteration in np.flatnonzero(record.sample(number).digests.any(0)).tolist():
            yield points[number].time(iteration), number, iteration


def _write(path: FileName, write: Any) -> Path:
    """Ranks under mpirun hold equal traces and name the same file, so one writes it."""
    if spreads():
        jointly(job_distribution(), "writing a trace", write, once=True)
    else:
        write()
    return local_path(path)
