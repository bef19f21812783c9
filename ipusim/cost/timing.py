"""A run's time and timeline, from the time of each step, on IPUs that wait only when they must."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ipusim.cost.rates import FIXED, Calibration, Cost, Rates
from ipusim.cost.steps import Buffer, DeviceStep, Repetition, Schedule
from ipusim.cost.traffic import Transfer
from ipusim.ops.transfer import IpuCopy

SKIPPED = "skipped"
"""The activity of a span that stands for more iterations like those before it."""
WAITING = "waiting"
_SHOWN_ITERATIONS = 4
_SHOWN_STEPS = 20_000


@dataclass(frozen=True)
class Span:
    """An interval in which an IPU does one thing."""

    ipu: int
    start: float
    seconds: float
    activity: str
    """A part of the training step, "recompute", a category of transfer, or `SKIPPED`."""
    label: str
    source: str = ""
    micro_batch: int | None = None
    on_io_tiles: bool = False
    parts: tuple[Span, ...] = ()
    """The steps of a pipeline stage, timed from its start."""


@dataclass(frozen=True)
class Timing:
    """How long a run takes, and what each IPU spends that time on."""

    seconds: float
    flops: list[int]
    """For each IPU, as is `busy`."""
    busy: list[dict[str, float]]
    """Seconds, by what they go on: a kind of work on the tiles, a kind of link, or `WAITING`."""
    spans: list[Span]

    @property
    def idle_share(self) -> float:
        """The share of all IPUs' time that they spend waiting."""
        return sum(ipu[WAITING] for ipu in self.busy) / len(self.busy) / self.seconds if self.seconds else 0.0

    @property
    def busiest_ipu(self) -> int:
        """The IPU that waits least."""
        return min(range(len(self.busy)), key=lambda ipu: self.busy[ipu][WAITING])

    @property
    def bound_by(self) -> str:
        """What the busiest IPU spends most of the run on."""
        busy = self.busy[self.busiest_ipu]
        return max(busy, key=busy.__getitem__)


def measure_time(schedule: Schedule, transfers: Mapping[DeviceStep, Transfer], rates: Rates) -> Timing:
    """Return the lower bound: every step runs at its peak rate."""
    costs = {step: rates.least(step, transfers.get(step)) for step, _ in schedule.main.walk()}
    return _timing(schedule, _Clock(costs, transfers), {"compute": 0.0})


def expect_time(schedule: Schedule, transfers: Mapping[DeviceStep, Transfer], rates: Rates, fit: Calibration) -> Timing:
    """Return the expected time, without a timeline."""
    costs = {step: rates.expected(step, transfers.get(step), fit) for step, _ in schedule.main.walk()}
    return _timing(schedule, _Clock(costs, transfers, has_spans=False), {FIXED: fit.run_seconds})


def _timing(schedule: Schedule, clock: _Clock, of_run: Cost) -> Timing:
    seconds, spans = clock.iteration(schedule.main)
    seconds += sum(of_run.values())
    flops = [0] * schedule.ipus
    busy = [dict(of_run) for _ in flops]
    for step, times in schedule.main.walk():
        flops[step.ipu] += times * step.flops
        spent = busy[_runs_on(step)]
        for resource, cost in clock.costs[step].items():
            spent[resource] = spent.get(resource, 0) + times * cost
    busy = [ipu | {WAITING: max(seconds - sum(ipu.values()), 0)} for ipu in busy]
    return Timing(seconds, flops, busy, spans if clock.has_spans else [])


def _runs_on(step: DeviceStep) -> int:
    """A copy holds up its sender, except in a pipeline, where it opens the stage that receives it."""
    return step.op.source if isinstance(step.op, IpuCopy) and step.site.stage is None else step.ipu


@dataclass(frozen=True)
class _Clock:
    costs: Mapping[DeviceStep, Cost]
    transfers: Mapping[DeviceStep, Transfer]
    has_spans: bool = True

    def iteration(self, block: Repetition) -> tuple[float, list[Span]]:
        """Each IPU takes its steps in order, as soon as their inputs exist. So IPUs overlap where data allows it."""
        free: dict[tuple[int, str], float] = defaultdict(float)
        ready: dict[Buffer, float] = defaultdict(float)
        spans: list[Span] = []
        for step in block.steps:
            inner = list(step.walk())
            lanes = {(_runs_on(s), s.site.tile_set) for s in inner if self.costs[s]}
            start = max([0.0, *(free[lane] for lane in lanes), *(ready[x] for s in inner for x in s.reads)])
            end = start
            for body in step.blocks:
                seconds, nested = self._pipeline(body) if body.pipelined else self._loop(body)
                spans += _shifted(nested, end)
                end += seconds
            if seconds := sum(self.costs[step].values()):
                spans += [self._span(step, start, seconds)] if self.has_spans else []
                end += seconds
            free.update(dict.fromkeys(lanes, end))
            ready.update((y, end) for s in inner for y in s.writes)
        return max(free.values(), default=0.0), spans

    def _loop(self, block: Repetition) -> tuple[float, list[Span]]:
        """All IPUs finish one iteration before any starts the next."""
        seconds, once = self.iteration(block)
        is_brief = len(once) * _SHOWN_ITERATIONS < _SHOWN_STEPS and not any(step.blocks for step in block.steps)
        shown = min(block.count, _SHOWN_ITERATIONS if is_brief else 1)
        spans = [span for index in range(shown) for span in _shifted(once, index * seconds)]
        if rest := block.count - shown:
            spans += _skipped({span.ipu for span in once}, shown * seconds, rest * seconds, f"{rest:,} more iterations")
        return block.count * seconds, spans

    def _pipeline(self, block: Repetition) -> tuple[float, list[Span]]:
        """Stage j takes micro-batch m in cycle m + j, and a cycle lasts as long as its busiest IPU."""
        steps: dict[tuple[int, int], list[DeviceStep]] = defaultdict(list)
        for step in block.steps:
            steps[step.site.stage or 0, _runs_on(step)].append(step)
        stages = {key: self.iteration(Repetition(of_stage)) for key, of_stage in steps.items()}
        last = max(stage for stage, _ in stages)
        # From cycle `last` until the last micro-batch has entered, all cycles are alike.
        alike = range(last + _SHOWN_ITERATIONS // 2, block.count - 1)
        now, length, spans = 0.0, 0.0, []
        for cycle in [*range(alike.start), *range(alike.start + len(alike), block.count + last)]:
            if alike and cycle == alike.stop:
                spans += _skipped({ipu for _, ipu in stages}, now, len(alike) * length, f"{len(alike):,} more cycles")
                now += len(alike) * length
            used: dict[int, float] = defaultdict(float)
            for (stage, ipu), (seconds, parts) in stages.items():
                if 0 <= (micro_batch := cycle - stage) < block.count:
                    activity = "backward" if any(s.site.part != "forward" for s in steps[stage, ipu]) else "forward"
                    span = Span(ipu, now + used[ipu], seconds, activity, f"stage {stage}", micro_batch=micro_batch)
                    spans.append(replace(span, parts=tuple(parts)) if micro_batch == 0 else span)
                    used[ipu] += seconds
            length = max(used.values(), default=0.0)
            now += length
        return now, spans

    def _span(self, step: DeviceStep, start: float, seconds: float) -> Span:
        if transfer := self.transfers.get(step):
            activity, label = str(transfer.category), f"{transfer.operation}: {transfer.subject}"
        else:
            activity = "recompute" if step.repeats_forward else step.site.part
            label = f"{step.op.name}: {step.site.name}" if step.site.name else step.op.name
        on_io_tiles = step.site.tile_set == "io"
        return Span(_runs_on(step), start, seconds, activity, label, step.site.source, on_io_tiles=on_io_tiles)


def _shifted(spans: list[Span], seconds: float) -> list[Span]:
    return [replace(span, start=span.start + seconds) for span in spans] if seconds else spans


def _skipped(ipus: Iterable[int], start: float, seconds: float, label: str) -> list[Span]:
    return [Span(ipu, start, seconds, SKIPPED, label) for ipu in sorted(ipus)]
