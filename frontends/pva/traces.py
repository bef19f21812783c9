"""Reading the traces of `libpvti`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(eq=False)
class Event:
    """A region, or a moment, whose `duration` is 0. Times are in microseconds."""

    label: str
    channel: str
    timestamp: int
    duration: int = 0
    _children: list[Event] = field(default_factory=list, repr=False)

    def children(self) -> list[Event]:
        """Return the events directly inside this one."""
        return self._children


@dataclass
class Thread:
    """A thread and its outermost events."""

    tid: int
    events: list[Event]


@dataclass
class Process:
    """A process and those of its threads that made marks."""

    pid: int
    threads: list[Thread]

    def thread(self, tid: int) -> Thread:
        """Return the thread with this id, or raise KeyError."""
        return {thread.tid: thread for thread in self.threads}[tid]


@dataclass
class Trace:
    """The marks in one file."""

    processes: list[Process]

    def process(self, pid: int) -> Process:
        """Return the process with this id, or raise KeyError."""
        return {process.pid: process for process in self.processes}[pid]


def openTrace(path: str | os.PathLike[str]) -> Trace:
    """Read a file that poprep's `libpvti` wrote. A region that never ended lasts until its thread's last mark."""
    marks: dict[int, dict[int, list[Any]]] = {}
    try:
        for mark in json.loads(Path(path).read_bytes()):
            marks.setdefault(mark["pid"], {}).setdefault(mark["tid"], []).append(mark)
        return Trace([Process(pid, [Thread(tid, _nested(own[tid])) for tid in own]) for pid, own in marks.items()])
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"'{path}' is not a whole trace of poprep's ({type(error).__name__}: {error}). The Poplar SDK's traces "
            """have another format. To make one, run the program with PVTI_OPTIONS='{"enable": "true"}'."""
        ) from None


def _nested(marks: list[Any]) -> list[Event]:
    outermost: list[Event] = []
    unfinished: list[Event] = []
    for mark in marks:
        event = Event(mark["name"], mark.get("cat", ""), round(mark["ts"]))
        for region in unfinished:
            region.duration = event.timestamp - region.timestamp
        if mark["ph"] in ("B", "i"):
            (unfinished[-1].children() if unfinished else outermost).append(event)
        if mark["ph"] == "B":
            unfinished.append(event)
        elif mark["ph"] == "E":
            matches = [x for x in unfinished if (x.label, x.channel) == (event.label, event.channel)]
            if matches:
                unfinished.remove(matches[-1])
    return outermost
