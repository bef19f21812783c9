"""Communication between instances. The backend is always poprep's own MPI transport."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from poprep.job.agreement import agree
from poprep.job.distribution import job_distribution, join_job
from poprep.job.instances import current_instance, runs_as_instances
from poprep_collectives.participants import confined_to

Result = TypeVar("Result")

_initialized = False


def registerBackend(path: str | os.PathLike[str], /) -> None:
    """Accepted without effect: no library is loaded."""


def registerDefaultBackend() -> None:
    """Accepted without effect: the backend is built in."""


def initializeBackend() -> None:
    """Start MPI, on all instances together. A distributed session does so too."""
    global _initialized
    join_job()
    _initialized = True


def init() -> None:
    """Start MPI, as `initializeBackend` does. Every instance must call this."""
    initializeBackend()


def isBackendInitialized() -> bool:
    """Tell whether `init` or `initializeBackend` has been called, and `finalizeBackend` has not since."""
    return _initialized


def finalizeBackend() -> None:
    """MPI itself stays up until the process exits, since it cannot be started twice."""
    global _initialized
    _initialized = False


def synchronize() -> None:
    """Return once every instance, or every one inside `execute_on_instances`, has called this."""
    agree(job_distribution(), "popdist.synchronize()")


def execute_on_instances(
    instances: Iterable[int], func: Callable[..., Result], *args: Any, **kwargs: Any
) -> Result | None:
    """Call `func` on the given instances, whose session calls then wait only for each other. The rest return None."""
    instance, chosen = current_instance(), set(instances)
    if unknown := chosen - set(range(instance.count)):
        raise ValueError(f"There is no instance {unknown.pop()!r}: this job has instances 0 to {instance.count - 1}.")
    if instance.index not in chosen:
        return None
    if not runs_as_instances():  # All ranks of a spread program are instance 0.
        return func(*args, **kwargs)
    with confined_to(chosen):
        return func(*args, **kwargs)
