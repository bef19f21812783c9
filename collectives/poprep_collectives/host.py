"""The cores and memory that this process may use, and how many ranks of its host share them."""

from __future__ import annotations

import ctypes
import math
import os
import resource
from dataclasses import dataclass
from typing import Literal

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
    counts: Literal["resident", "data", "addresses"] = "resident"
    """Resident private pages, all writable private mappings, or every mapping."""

    def in_use(self) -> int:
        """Return the bytes that this process has taken and cannot reuse, or 0 where that cannot be told."""
        # Without mallinfo2, freed memory cannot be told from memory in use.
        if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
            return 0
        import psutil

        libc.mallinfo2.restype = _HeapFigures
        info = psutil.Process().memory_info()
        taken = {"resident": info.rss - info.shared, "data": info.data, "addresses": info.vms}[self.counts]
        return max(0, taken - libc.mallinfo2().free)


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`. `free` is its `fordblks`."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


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
    return limits + process_limits()


def process_limits() -> list[MemoryLimit]:
    """Return the limits that `ulimit` sets. Unlike the others they take no time to read."""
    limits = [
        MemoryLimit("each process, by ulimit -d,", resource.getrlimit(resource.RLIMIT_DATA)[0], 1, True, "data"),
        MemoryLimit("each process, by ulimit -v,", resource.getrlimit(resource.RLIMIT_AS)[0], 1, True, "addresses"),
    ]
    return [limit for limit in limits if limit.size != resource.RLIM_INFINITY]
