"""Waiting for other ranks without starving them, and without waiting for ever."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Collection

from poprep_collectives.errors import CollectiveError
from poprep_collectives.launcher import owning_launch
from poprep_collectives.settings import TIMEOUT

WARNING_SECONDS = 60.0
TIMEOUT_SECONDS = 1800.0
_SPIN_SECONDS = 1e-3


def timeout_seconds(default: float = TIMEOUT_SECONDS) -> float:
    """Return POPREP_TIMEOUT, the longest that a rank waits for another."""
    try:
        seconds = float(TIMEOUT.text or default)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise CollectiveError(TIMEOUT.refusal())
    return seconds


class Patience:
    """The clock of one wait."""

    def __init__(self, label: str, default_limit: float = TIMEOUT_SECONDS) -> None:
        self.label = label
        self.default_limit = default_limit
        self.start = time.monotonic()
        self._warned = False

    def check(self, ranks: Collection[int]) -> None:
        """Warn once that `ranks` are late, and raise when POPREP_TIMEOUT has passed."""
        elapsed, limit = time.monotonic() - self.start, timeout_seconds(self.default_limit)
        if elapsed > limit:
            raise CollectiveError(
                f"{self._describe(ranks, elapsed)} Look for a loop, or an MPI call of the program's own, that it is "
                f"stuck in. If it is only slow, raise POPREP_TIMEOUT (now {limit:g} s)."
            )
        if elapsed > WARNING_SECONDS and not self._warned:
            self._warned = True
            outlook = "It goes on waiting." if limit == math.inf else f"The job ends after {limit:g} s."
            sys.stderr.write(f"poprep: {self._describe(ranks, elapsed)} {outlook}\n")
            sys.stderr.flush()

    def _describe(self, ranks: Collection[int], elapsed: float) -> str:
        awaited = f"rank {', '.join(map(str, sorted(ranks)))}" if ranks else "the other ranks"
        return f"Rank {owning_launch().rank} has waited {elapsed:.0f} s for {awaited} in {self.label}."


def wait_for(missing: Callable[[], Collection[int]], label: str, default_limit: float = TIMEOUT_SECONDS) -> None:
    """Poll `missing`, which returns the ranks still awaited, until there are none."""
    patience = Patience(label, default_limit)
    while ranks := missing():
        elapsed = time.monotonic() - patience.start
        if elapsed < _SPIN_SECONDS:
            os.sched_yield()
        else:
            patience.check(ranks)
            time.sleep(min(elapsed / 10, 1e-3))
