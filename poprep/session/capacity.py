"""Refusing a Program that cannot fit in the host's memory, before the kernel kills the process for trying."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ipusim.errors import popart_exception
from ipusim.formats import carrier
from ipusim.program import Program
from ipusim.types import TensorType
from poprep_collectives import Layout

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@cache
def host_memory() -> int:
    """The host's bytes of memory, or its container's limit if that is lower."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    return installed


def check_fits(subject: str, type: TensorType, copies: int = 1) -> None:
    """Refuse `copies` of a tensor if they alone exceed the host's memory."""
    needed = copies * type.size * carrier(type.dtype).itemsize
    if needed > host_memory():
        each, remedy = ("", "") if copies == 1 else (f" in each of {copies:,} copies", ", use fewer replicas")
        raise popart_exception(
            f"{subject} is {type}{each}, which takes {needed / 2**30:,.1f} GiB ({needed:,} bytes), but this host has "
            f"{host_memory() / 2**30:,.1f} GiB of memory. Make it smaller{remedy}, or run on hosts with more memory."
        )


def check_capacity(program: Program, layout: Layout) -> None:
    for subject, type, copies in _held_at_once(program, layout):
        check_fits(subject, type, copies)


def _held_at_once(program: Program, layout: Layout) -> Iterator[tuple[str, TensorType, int]]:
    """Yield tensors with the least number of copies that this rank holds: equal replicas share one."""
    for name, variable in program.variables.items():
        yield f"Variable '{name}'", variable.type, len(np.unique(variable.holdings[layout.owned]))
    for name, stream in program.streams.items():
        yield f"Stream '{name}'", stream.type, layout.per_rank if stream.direction == "out" else 1
    for entry in program.entries.values():
        for instruction in entry.region.walk():
            for slot in instruction.outputs:
                yield f"The result of {instruction}", slot.type, 1
