"""Holding back Ctrl-C and other signals during work that must not stop half-way."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def interrupts_deferred(active: bool = True) -> Iterator[None]:
    """Run Python's signal handlers only after the block. A signal that comes twice is handled at once."""
    is_main = active and threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    handlers = {int(number): handler for number, handler in found.items() if callable(handler)}
    waiting: dict[int, FrameType | None] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        if number in waiting:
            del waiting[number]
            handlers[number](number, frame)
        else:
            waiting[number] = frame

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in waiting.items():
            handlers[number](number, frame)
