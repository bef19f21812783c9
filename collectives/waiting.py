"""Waiting for other ranks without starving them, and without waiting for ever."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection

from collectives.errors import CollectiveError
from collectives.launcher import current_launch

WARNING_SECONDS = 60.0
_SPIN_SECONDS = 1e-3


def timeout_seconds() -> float:
    text = os.environ.get("POPREP_TIMEOUT", "").strip() or "1800"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise CollectiveError(f"POPREP_TIMEOUT is {text!r}. Set it to a positive number of seconds, such as 1800.")
    return seconds


def wait_for(missing: Callable[[], Collection[int]], label: str) -> None:
    """Poll `missing`, which returns the ranks still awaited, until there are none."""
    start = time.monotonic()
    warned = False
    while ranks := missing():
        elapsed = time.monotonic() - start
        if elapsed < _SPIN_SECONDS:
            os.sched_yield()
            continue
        time.sleep(min(elapsed / 10, 1e-3))
        limit = timeout_seconds()
        if elapsed > limit:
            raise CollectiveError(
                f"{_describe(ranks, elapsed, label)} If it is only slow, raise POPREP_TIMEOUT (now {limit:g} s)."
            )
        if elapsed > WARNING_SECONDS and not warned:
            warned = True
            print(f"poprep: {_describe(ranks, elapsed, label)} The job ends after {limit:g} s.", file=sys.stderr)


def _describe(ranks: Collection[int], elapsed: float, label: str) -> str:
    awaited = ", ".join(map(str, sorted(ranks)))
    return f"Rank {current_launch().rank} has waited {elapsed:.0f} s for rank {awaited} in {label}."
