"""Holding BLAS to one thread while any run is in progress, since its results depend on their number.

Some builds have one limit for the process, and others one for each thread. So every thread that computes sets it, and
only the last run to end lifts it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_runs: list[list[int]] = []
"""For each run in progress, the libraries' limits from before the first."""
_thread = threading.local()


@contextmanager
def one_thread() -> Iterator[None]:
    with _lock:
        _runs.append(_runs[0] if _runs else [library.num_threads for library in _libraries()])
        _set([1] * len(_runs[0]))
    try:
        yield
    finally:
        with _lock:
            before = _runs.pop()
            if not _runs:
                _set(before)
                _thread.has_joined = False


def join_limit() -> None:
    """Put a thread of the pool under the limit of the runs that it helps."""
    if _runs and not getattr(_thread, "has_joined", False):
        with _lock:
            if _runs:
                _set([1] * len(_runs[0]))
                _thread.has_joined = True


def _set(limits: list[int]) -> None:
    for library, limit in zip(_libraries(), limits):
        # From threadpoolctl 3.8, OpenBLAS ignores every thread but the first that set its limit, until this is called.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(limit)
        release(force=True)


@cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers
