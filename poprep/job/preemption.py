"""Noticing that a scheduler is about to end the job, on every rank at the same step."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

from ipusim.errors import popart_exception
from poprep.job.agreement import agree, exchange
from poprep.job.distribution import job_distribution
from poprep_collectives.workers import PREEMPTION_SIGNALS

_CALL = "poprep.preempted"

_earlier_handlers: dict[int, Any] = {}
_received: set[int] = set()


def preempted() -> bool:
    """Tell whether any rank has received SIGTERM or SIGUSR1. Every rank must call this, and all get the same answer.

    Call it once a step; when it is True, save and exit. From the first call on, those two signals no longer end the
    process, so also call it once before a long start-up. A Python handler that was installed earlier still runs.
    """
    if not _earlier_handlers:
        if threading.current_thread() is not threading.main_thread():
            raise popart_exception("Only the main thread can catch signals. Make the first call of preempted() there.")
        _earlier_handlers.update({number: signal.getsignal(number) for number in PREEMPTION_SIGNALS})
        for number in PREEMPTION_SIGNALS:
            signal.signal(number, _note)
    job = job_distribution()
    if len(job.ranks) == 1:
        return bool(_received)
    agree(job, _CALL)
    return any(exchange(job, bool(_received), _CALL).values())


def _note(number: int, frame: FrameType | None) -> None:
    _received.add(number)
    if callable(earlier := _earlier_handlers.get(number)):
        earlier(number, frame)


def _forget() -> None:
    """A forked worker must still end when its pool terminates it."""
    for number, handler in _earlier_handlers.items():
        if signal.getsignal(number) is _note:
            signal.signal(number, handler or signal.SIG_DFL)
    _earlier_handlers.clear()
    _received.clear()


os.register_at_fork(after_in_child=_forget)
