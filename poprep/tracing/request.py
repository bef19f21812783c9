"""The program's side of `poprep trace -- COMMAND`: it records the runs that an environment variable asks for."""

from __future__ import annotations

import atexit
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ipusim.engine import Engine
from poprep.session.core import SessionCore, watchers
from poprep.tracing.trace_file import write_trace
from poprep.tracing.watching import Tracer
from poprep_collectives.launcher import owning_launch


def answer_request(text: str) -> None:
    """`text` is JSON: the file's path, the first and last run, and the arguments of `poprep.trace`."""
    watchers.append(watcher := _Requested(**json.loads(text)))
    atexit.register(watcher.write)


class _Requested:
    """Counts the runs of all the process's sessions."""

    def __init__(self, path: str, first: int, last: int, only: list[str] | None, budget_mb: float) -> None:
        self._path, self._wanted = path, range(first, last + 1)
        self._tracer = Tracer(self.wants, only, budget_mb)
        self._runs = 0
        self._unwritten_in: int | None = None
        """The process that has runs to write. One that it forks has them too, but must leave the file alone."""

    def wants(self, core: SessionCore) -> bool:
        self._runs += 1
        return self._runs in self._wanted

    @contextmanager
    def watching(self, core: SessionCore, entry: str) -> Iterator[Engine]:
        """A rank that fails ends without exit handlers, so a failed run is written at once."""
        self._tracer.next_run, self._unwritten_in = self._runs, os.getpid()
        try:
            with self._tracer.watching(core, entry) as engine:
                yield engine
        except Exception:
            self.write()
            raise
        if self._runs == self._wanted[-1]:
            self.write()

    def write(self) -> None:
        trace = self._tracer.trace
        if self._unwritten_in == os.getpid() and owning_launch().rank == 0 and trace.runs:
            self._unwritten_in = None
            write_trace(self._path, trace.recorded(), trace.findings())
