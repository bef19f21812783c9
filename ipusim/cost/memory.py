"""The bytes that are alive on each IPU at each step."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from ipusim.cost.steps import Buffer, DeviceStep, Kind, Repetition, Schedule, works_in_place
from ipusim.ops.shape import Assign
from ipusim.program import Program
from ipusim.site import MAIN

KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class IpuMemory:
    """One IPU's memory over the schedule."""

    live: np.ndarray
    """Bytes, with a row for each of `KINDS` and a column for each step. A loop's steps appear once."""
    peak_step: int
    at_peak: list[Buffer]
    """Largest first."""

    @property
    def peak_bytes(self) -> int:
        """The most bytes that are alive at one step."""
        return int(self.live[:, self.peak_step].sum())

    @property
    def state(self) -> list[Buffer]:
        """The variables and constants on this IPU, largest first."""
        return [x for x in self.at_peak if x.resident]

    @property
    def state_bytes(self) -> int:
        """Variables and constants, which no schedule could avoid."""
        return sum(x.nbytes for x in self.state)


@dataclass(frozen=True)
class Memory:
    """The memory of one replica."""

    steps: list[DeviceStep]
    ipus: list[IpuMemory]
    stashes: list[Buffer]
    remote: dict[Kind, int]
    """Bytes in streaming memory."""

    @property
    def remote_bytes(self) -> int:
        """All that rests in streaming memory."""
        return sum(self.remote.values())

    @property
    def variable_bytes(self) -> int:
        """The variables that stay on chip, on all IPUs."""
        return sum(x.nbytes for ipu in self.ipus for x in ipu.state if x.kind != "constant")


def most_bytes(program: Program) -> int:
    """A quick bound that no IPU's peak exceeds: every value alive at once, recomputed and in the deepest stash."""
    region = program.entries[MAIN].region
    values = sum(y.type.nbytes for instruction in region.walk() for y in instruction.outputs)
    state = sum(v.type.nbytes for v in program.variables.values()) + sum(x.type.nbytes for x in region.parameters)
    return state + values * (2 + program.execution.pipeline_stages)


def measure_memory(schedule: Schedule) -> Memory:
    """Follow each buffer from the step that makes it to the last that needs it."""
    lives = _Lives()
    lives.visit(schedule.main)
    end = max(len(lives.steps) - 1, 0)
    spans: list[dict[Buffer, tuple[int, int]]] = [{} for _ in range(schedule.ipus)]
    for x in dict.fromkeys([*(x for x in schedule.state if not x.off_chip), *lives.first]):
        # Without a reader a variable still takes memory, but a constant was only ever an op's attribute.
        unused = [] if x.kind == "constant" else [0]
        for ipu in (lives.ipus.get(x) or unused) if x.ipu is None else [x.ipu]:
            spans[ipu][x] = (0, end) if x.resident else (lives.first[x], lives.last_needed(x))
    remote: Counter[Kind] = Counter()
    for x in (*schedule.remote.values(), *schedule.state, *schedule.parked):
        remote[x.kind] += x.nbytes if x.off_chip else 0
    stashes = [x for x in (*lives.first, *schedule.parked) if x.kind == "stash"]
    return Memory(lives.steps, [_profile(of_ipu, end + 1) for of_ipu in spans], stashes, dict(+remote))


def _profile(spans: dict[Buffer, tuple[int, int]], steps: int) -> IpuMemory:
    changes = np.zeros((len(KINDS), steps + 1), np.int64)
    for x, (first, last) in spans.items():
        row, size = KINDS.index(x.kind), x.nbytes
        changes[row, first] += size
        changes[row, last + 1] -= size
    live = changes.cumsum(axis=1)[:, :steps]
    peak = int(live.sum(axis=0).argmax())
    at_peak = (x for x, (first, last) in spans.items() if first <= peak <= last)
    return IpuMemory(live, peak, sorted(at_peak, key=lambda x: -x.nbytes))


@dataclass
class _Lives:
    """The first and last step at which each buffer is needed."""

    steps: list[DeviceStep] = field(default_factory=list)
    first: dict[Buffer, int] = field(default_factory=dict)
    last: dict[Buffer, int] = field(default_factory=dict)
    pinned: dict[Buffer, int] = field(default_factory=dict)
    """The end of a loop whose next iteration needs it again."""
    ipus: dict[Buffer, set[int]] = field(default_factory=lambda: defaultdict(set))

    def visit(self, block: Repetition) -> dict[Buffer, None]:
        """Return the buffers that the block touches."""
        start = len(self.steps)
        touched: dict[Buffer, None] = {}
        for step in block.steps:
            for buffers, ipu in ((step.reads, step.input_ipu), (step.writes, step.ipu)):
                for x in buffers:
                    self.first.setdefault(x, len(self.steps))
                    self.last[x], touched[x] = len(self.steps), None
                    x.source = x.source or step.site.source
                    if x.ipu is None and not (step.blocks or isinstance(step.op, Assign)):
                        self.ipus[x].add(ipu)
            self.steps.append(step)
            for inner in step.blocks:
                touched |= self.visit(inner)
        for x in touched:
            if block.pipelined and x.kind == "stash":
                self.first[x] = start - 1
            if block.count > 1 and self.first[x] < start:
                self.pinned[x] = len(self.steps) - 1
        return touched

    def last_needed(self, x: Buffer) -> int:
        last = self.last[x]
        is_reused = last > self.first[x] and x in self._overwritten(last)
        return max(last - is_reused, self.pinned.get(x, 0))

    def _overwritten(self, position: int) -> tuple[Buffer, ...]:
        """The inputs whose memory a step could give to its outputs, if it is their last reader."""
        step = self.steps[position]
        if step.blocks or isinstance(step.op, Assign):
            return step.reads
        if not (step.writes and works_in_place(step.op)):
            return ()
        dying = (x for x in step.reads if self.last[x] == position > self.pinned.get(x, -1) and not x.resident)
        return tuple(x for x in dying if x.nbytes == step.writes[0].nbytes and x is not step.writes[0])[:1]
