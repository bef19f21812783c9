"""A watch over the start of MPI, which waits for every rank, for ever, and lets no other thread run meanwhile.

The watch is a child process. It also looks at the other ranks on its host, since a launcher need not react to a rank
that exits before it has started MPI.
"""

from __future__ import annotations

import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from poprep_collectives.errors import CollectiveError
from poprep_collectives.launcher import LAUNCHER_VARIABLES, owning_launch
from poprep_collectives.waiting import Patience, timeout_seconds

if TYPE_CHECKING:
    from psutil import Process

_POLL_SECONDS = 1.0
_LAUNCHER_PROCESSES = ("hydra_pmi_proxy", "mpiexec", "mpirun", "orte", "prte")
# The watcher's stdin closes when MPI has started. That is usually quick, so it waits before it imports anything.
_WATCH = f"""import select
if not select.select([0], [], [], {_POLL_SECONDS})[0]:
    from poprep_collectives.startup import watch_parent
    watch_parent()"""


@contextmanager
def watched() -> Iterator[None]:
    """Kill this process, after saying why, if the block waits for a rank that has exited or is stuck."""
    timeout_seconds()  # A bad setting is reported here, where it can be raised.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with subprocess.Popen([sys.executable, "-S", "-c", _WATCH], stdin=subprocess.PIPE, env=environment) as watch:
        try:
            yield
        finally:
            watch.kill()


def watch_parent() -> None:
    """The watch's own program. It returns when its stdin closes, or when it has killed the rank."""
    import psutil

    launch, patience, rank = owning_launch(), Patience("the start of MPI"), psutil.Process().parent()
    patience.start -= _POLL_SECONDS
    earlier = None
    try:
        while True:
            # Only on a single host can the ranks that are late, or gone, be seen.
            starting = _local_ranks(rank) if launch.local_size == launch.size else {}
            # The launcher may still be starting ranks, so a rank counts as gone only if two polls agree.
            if starting and starting.keys() == earlier and (gone := set(range(launch.size)) - starting.keys()):
                raise CollectiveError(
                    f"Rank {', '.join(map(str, sorted(gone)))} left the job after 0 runs, before MPI had started, "
                    f"while rank {launch.rank} was waiting for it. Every rank must create the same sessions."
                )
            earlier = starting.keys()
            patience.check([peer for peer, has_begun in starting.items() if not has_begun])
            if select.select([0], [], [], _POLL_SECONDS)[0]:
                return
    except CollectiveError as error:
        print(f"poprep: {error}", file=sys.stderr, flush=True)
        time.sleep(0.1)  # The launcher drops output that it has not yet forwarded.
        rank.kill()


def _local_ranks(own: Process) -> dict[int, bool]:
    """Map each living rank on this host to whether it has begun to start MPI. Give nothing rather than a guess."""
    import psutil

    variable = LAUNCHER_VARIABLES[owning_launch().launcher].rank
    try:
        launcher = next(parent for parent in own.parents() if parent.name().startswith(_LAUNCHER_PROCESSES))
        return {
            int(child.environ()[variable]): any(_WATCH in below.cmdline() for below in child.children(recursive=True))
            for child in launcher.children()
            if child.status() != psutil.STATUS_ZOMBIE
        }
    except (psutil.Error, KeyError, StopIteration):
        return {}
