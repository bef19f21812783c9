"""The cores and memory that this process may use, and how many ranks of its host share them."""

from __future__ import annotations

import math
import os
import resource
from dataclasses import dataclass

from poprep_collectives import cgroups
from poprep_collectives.launcher import owning_launch


@dataclass(frozen=True)
class MemoryLimit:
    """`size` bytes for `ranks` ranks together. `source` completes "... has 4 GiB"."""

    source: str
    size: int
    ranks: int = 1
    per_process: bool = False
    """Each further rank on this host would get as much again."""


def core_share() -> int:
    """Return how many threads this rank can keep busy: its share of the cores, its affinity and its cgroups' quotas."""
    ranks, cores = owning_launch().local_size, os.cpu_count() or 1
    shares = [cores // ranks]
    if hasattr(os, "sched_getaffinity"):
        shares.append(len(os.sched_getaffinity(0)))
    # Rounded up: with a quota of 1.5 cores, two threads get more done than one.
    shares += [math.ceil(quota / cgroups.count_processes(group, ranks)) for group, quota in cgroups.cpu_quotas()]
    return max(1, min(shares))


def memory_limits(ranks: int = 1) -> list[MemoryLimit]:
    """Return every limit on this process's private memory, given that `ranks` ranks on its host will allocate."""
    limits = [MemoryLimit("this host", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), ranks)]
    for group, size in cgroups.memory_limits():
        sharing = cgroups.count_processes(group, ranks)
        limits.append(MemoryLimit(f"the cgroup {group}", size, sharing, per_process=sharing == 1 < ranks))
    for name, flag in (("RLIMIT_DATA", "-d"), ("RLIMIT_AS", "-v")):
        size = resource.getrlimit(getattr(resource, name))[0]
        if size != resource.RLIM_INFINITY:
            limits.append(MemoryLimit(f"each process, by {name} (ulimit {flag}),", size, per_process=True))
    return limits
