"""The limits that Linux control groups put on this process, as containers, systemd and Slurm set them.

A limit binds all groups below its own, so each group from the process's own up to the mount point is read. Versions 1
and 2 may be mounted side by side.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def cpu_quotas() -> Iterator[tuple[Path, float]]:
    """Yield each group that has a quota of CPU time or a set of cores, and what that comes to in cores."""
    for group in _groups("cpuset"):
        text = _read(group / "cpuset.cpus.effective") or _read(group / "cpuset.effective_cpus")
        if spans := re.findall(r"(\d+)(?:-(\d+))?", text):  # As in "0-3,8".
            yield group, sum(int(last or first) - int(first) + 1 for first, last in spans)
    for group in _groups("cpu"):
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        if len(words.split()) == 2 and words.split()[0].isdecimal():  # "max" and -1 mean none.
            quota, period = map(int, words.split())
            yield group, quota / period


def memory_limits() -> Iterator[tuple[Path, int]]:
    """Yield each group that limits memory, and its bytes. Version 1 writes "no limit" as a huge number."""
    for group in _groups("memory"):
        sizes = [_read(group / name).strip() for name in ("memory.max", "memory.limit_in_bytes")]
        if not (group.parent / "memory.stat").exists():
            # Version 1 also tells the limit of the groups above, which a container cannot see.
            sizes += re.findall(r"^hierarchical_memory_limit (\d+)", _read(group / "memory.stat"), re.MULTILINE)
        if numbers := [int(size) for size in sizes if size.isdecimal()]:
            yield group, min(numbers)


def count_processes(group: Path, most: int) -> int:
    """Count the processes in and below `group`, from 1 up to `most`. No more ranks than that can share its limits."""
    count = 0
    for folder, _, _ in os.walk(group):
        count += len(_read(Path(folder, "cgroup.procs")).split())
        if count >= most:
            break
    return min(count, most) or most


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, in each hierarchy that may have `controller`."""
    paths = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(PROC / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            root, point = map(_unescape, mount.split()[3:5])
            # A container's mount may show only its own part of the hierarchy.
            if paths[kind].is_relative_to(root) and ".." not in paths[kind].parts:
                below = paths[kind].relative_to(root)
                yield from (Path(point, part) for part in (below, *below.parents))


def _unescape(field: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    """A file that is missing or closed to us sets no limit."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
