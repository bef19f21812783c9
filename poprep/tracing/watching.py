"""Recording a session's runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ipusim.engine import Engine
from ipusim.errors import popart_exception
from ipusim.garbage import collector_paused
from ipusim.program import Program
from poprep.job.agreement import agree
from poprep.job.distribution import Distribution, translated_errors
from poprep.session.core import SessionCore, watchers
from poprep.session.protocol import Session, runs_on
from poprep.tracing.outline import Outline
from poprep.tracing.probes import with_probes
from poprep.tracing.record import Record
from poprep.tracing.traces import Trace

BUDGET_MB = 256


@contextmanager
def trace(
    session: Session, only: str | Iterable[Any] | None = None, *, budget_mb: float = BUDGET_MB
) -> Iterator[Trace]:
    """Record every op's result on every replica, in each run of the block. No bit changes. Every rank must call this.

    `only` has names or patterns of tensors and modules; a module stands for all that is in it, gradients included.
    Each result gets a digest and statistics. The smallest also keep their values, within `budget_mb` MiB.
    """
    tracer = Tracer(runs_on(session), only, budget_mb)
    watchers.append(tracer)
    try:
        yield tracer.trace
    finally:
        watchers.remove(tracer)


class Tracer:
    """Fills a Trace from the runs of the cores that it `wants`."""

    def __init__(
        self, wants: Callable[[SessionCore], bool], only: str | Iterable[Any] | None, budget_mb: float
    ) -> None:
        if not budget_mb >= 0:
            raise popart_exception(f"A trace's budget must be 0 or more MiB, but it is {budget_mb}.")
        self.trace = Trace()
        self.next_run = 1
        self.wants, self._budget = wants, budget_mb * 2**20
        listed: Any = [only] if isinstance(only, str) or hasattr(only, "id") else only
        self._only = None if listed is None else [getattr(x, "id", x) for x in listed]
        self._prepared: dict[tuple[Program, str], tuple[Outline, Engine]] = {}
        self._record: Record

    @contextmanager
    def watching(self, core: SessionCore, entry: str) -> Iterator[Engine]:
        """A run that fails is kept too, as far as this rank's replicas came."""
        agree(
            core.distribution,
            "a traced run",
            {"`only`": repr(self._only), "the budget": repr(self._budget)},
            "Trace alike on every rank.",
        )
        outline, engine = self._prepare(core, entry)
        self._record = Record.empty(self.next_run, outline.points, core.program.replicas)
        self.next_run += 1
        self.trace.add(self._record, outline, self._budget)
        own, engine.store = engine.store, core.engine.store
        try:
            yield engine
        finally:
            engine.store = own  # Or a finished trace would keep the session's memory.
        _share(self._record, core.distribution)

    @collector_paused()
    def _prepare(self, core: SessionCore, entry: str) -> tuple[Outline, Engine]:
        if (key := (core.program, entry)) not in self._prepared:
            outline, plain = Outline(*key), core.engine
            outline.choose(self._only, self._budget)
            program = with_probes(outline, entry, lambda *arguments: self._record.add(*arguments))
            self._prepared[key] = outline, Engine(program, plain.layout, plain.transport, plain.observer)
        return self._prepared[key]


def _share(record: Record, distribution: Distribution) -> None:
    """Give every rank the rows of all replicas. An instance that runs alone keeps its own."""
    if distribution.layout.ranks == 1 or distribution.is_confined:
        return
    owned, everyone = distribution.layout.owned, np.arange(record.replicas)
    for name in ("digests", "statistics", "values"):
        if (array := getattr(record, name)).size:
            with translated_errors():
                setattr(
                    record, name, distribution.collect(array[owned.start : owned.stop], everyone, "sharing a trace")
                )
