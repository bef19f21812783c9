"""Arrays move in pieces, so that a file of any size needs little memory, and threads can share the work."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ipusim.pool import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")

PIECE_BYTES = 1 << 23
"""How much of an array one thread reads or writes at a time, and one rank sends."""
LONGEST_CALL = 1 << 30  # macOS refuses to read or write 2 GB at once.


def piece_length(dtype: np.dtype) -> int:
    """The number of elements in `PIECE_BYTES`."""
    return max(1, PIECE_BYTES // max(1, dtype.itemsize))


def may_use_threads() -> bool:
    """A background save leaves the cores to training. It may also outlive the main thread, and then no pool works."""
    return threading.current_thread() is (main := threading.main_thread()) and main.is_alive()


def on_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `work(item)` for each item, computed on this rank's share of the cores."""
    if len(items) <= 1 or not may_use_threads():
        return list(map(work, items))
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(work, items))
