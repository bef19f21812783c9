"""What a trace knows of a program: its points, each one result of one of the user's ops."""

from __future__ import annotations

import linecache
import math
from bisect import bisect_right
from dataclasses import dataclass, field

import numpy as np

from ipusim.site import Site
from ipusim.types import Shape, carrier
from ipusim.wording import first_few
from poprep.reports.wording import printable

VARIABLE = "Variable"
"""The op of the points that hold a variable's value when a run starts, or after its last loop."""


@dataclass(eq=False)
class Point:
    """Inside loops it has one value for each iteration. Those of nested loops are numbered as they run."""

    op: str
    site: Site
    code: str
    """The text of the user's line."""
    attributes: str
    """A digest of the op's settings, such as a collective's grouping."""
    names: list[str]
    shape: Shape
    dtype: np.dtype
    start: int
    """The time of its first iteration. Each value of each point takes one tick."""
    reads: list[int] = field(default_factory=list)
    """The numbers of the points that it is made from, those of a loop's previous iteration included."""
    loops: list[tuple[int, int]] = field(default_factory=list)
    """For each loop around it, outermost first, the iterations and the ticks of one."""
    variable: str = ""
    """The variable that holds it, if it is read at the start of the run or left at the end."""
    result: str = ""
    """The stream that takes it to the host, or the weight or optimizer state that it is left in."""
    filled: float = 1
    """For a shard, the share of the elements that are not padding."""
    recorded: int = 0
    """How many iterations have a digest and statistics."""
    has_values: bool = False

    @property
    def iterations(self) -> int:
        return math.prod(count for count, _ in self.loops)

    @property
    def nbytes(self) -> int:
        """Of one value on one replica, as the engine holds it."""
        return math.prod(self.shape) * carrier(self.dtype).itemsize

    def time(self, iteration: int) -> int:
        time = self.start
        for count, ticks in reversed(self.loops):
            iteration, index = divmod(iteration, count)
            time += index * ticks
        return time

    def iterations_by(self, time: int) -> int:
        """Return how many of its iterations have run by then."""
        return bisect_right(range(min(self.iterations, 2**62)), time, key=self.time)

    def is_in(self, module: str) -> bool:
        """Tell whether the op is in this module or name scope, or in one inside it."""
        return self.site.module == module or self.site.module.startswith((f"{module}.", f"{module}/"))


@dataclass(frozen=True)
class Place:
    """An op, at one moment of a trace."""

    run: int
    micro_batch: int
    """Counted from 1 in each run."""
    op: str
    site: Site
    code: str
    """The text of the user's line."""
    replicas: tuple[int, ...]

    @property
    def module(self) -> str:
        """The path of the PyTorch module, or PopXL's name scope."""
        return self.site.module

    @property
    def source(self) -> str:
        """The user's `file:line`."""
        return self.site.source

    @property
    def calls(self) -> tuple[str, ...]:
        """The lines that led to `source`, innermost first."""
        return self.site.calls

    @property
    def part(self) -> str:
        """One of "forward", "backward" and "update"."""
        return self.site.part

    def _text(self, heading: str, *details: str) -> str:
        lines = [self.site.describe(self.op), *[f"    {self.code}"] * bool(self.code), *details]
        return "\n  ".join(map(printable, [f"{heading} in run {self.run}, micro-batch {self.micro_batch}:", *lines]))


def code_at(site: Site) -> str:
    """Return the text of the site's line, or nothing if its file is not on this machine."""
    file, _, line = site.source.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdecimal() else ""


def spelled(replicas: np.ndarray | tuple[int, ...]) -> str:
    """Name ascending replicas, as in "replicas 0-3, 8 and 5 more"."""
    runs = np.split(np.asarray(replicas), np.flatnonzero(np.diff(replicas) != 1) + 1)
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return f"replica{'s' * (len(replicas) > 1)} {first_few(spans, 6)}"
