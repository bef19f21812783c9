"""What other settings would save, found by editing the schedule and measuring it again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ipusim.cost.estimate import Change, Estimate, estimate
from ipusim.cost.steps import Buffer, DeviceStep, Repetition, Schedule
from ipusim.cost.traffic import Transfer
from ipusim.ops.transfer import IpuCopy, RemoteOp
from ipusim.program import Program
from ipusim.types import FLOAT32
from poprep_collectives.shards import shard_length

Action = Literal["shard", "off_chip", "on_chip", "recompute", "together", "float16", "accumulate"]
MEMORY = "memory"
_LEAST_SHARE = 0.01
"""A smaller part of a link's traffic is not worth a sentence."""


@dataclass(frozen=True)
class Saving:
    """The bytes that one change would save: of the highest peak, or of a link's traffic in a run."""

    action: Action
    resource: str
    """`MEMORY`, or a kind of link."""
    saved_bytes: int
    after: Estimate | None = None
    """The figures with the change made, unless they would need another Program."""


def find_savings(program: Program, before: Estimate) -> list[Saving]:
    """Return what would help a program that does not fit, or that one link bounds. The largest savings come first."""
    capacity, links = before.placement.system.chip.memory_bytes, before.placement.system.chip.link_rates
    savings = _memory_savings(program, before, capacity) if _peak(before) > capacity else []
    for link in dict.fromkeys(timing.bound_by for timing in (before.timing, before.expected)):
        if link in links:
            least = _LEAST_SHARE * _traffic(link, before)
            savings += (x for x in _largest_first(_link_savings(program, before, link)) if x.saved_bytes >= least)
    return savings


def _memory_savings(program: Program, before: Estimate, capacity: int) -> list[Saving]:
    changes: dict[Action, Change] = {"shard": partial(_shard, program), "recompute": _recompute}
    if before.placement.system.chip.streaming_bytes:
        changes["off_chip"] = partial(_move_state, True)
    savings = _largest_first(_measured(program, before, changes, MEMORY, _peak))
    if len(savings) > 1 and _peak(before) - savings[0].saved_bytes > capacity:
        useful = [changes[saving.action] for saving in savings]
        savings += _measured(program, before, {"together": partial(_in_turn, useful)}, MEMORY, _peak)
    return savings


def _link_savings(program: Program, before: Estimate, link: str) -> Iterator[Saving]:
    if link == "streaming memory":
        changes: dict[Action, Change] = {
            "shard": partial(_shard, program),
            "on_chip": partial(_move_state, False),
            "recompute": _recompute,
        }
        yield from _measured(program, before, changes, link, partial(_traffic, link))
    wide = _traffic(link, before, lambda step, _: step.operand is not None and step.operand.dtype == FLOAT32)
    yield Saving("float16", link, wide // 2)
    if link != "host":
        yield Saving("accumulate", link, _traffic(link, before, partial(_is_once_in_a_batch, program)) // 2)


def _measured(
    program: Program, before: Estimate, changes: dict[Action, Change], resource: str, size: Callable[[Estimate], int]
) -> Iterator[Saving]:
    placement = before.placement
    for action, change in changes.items():
        after = estimate(program, placement.system, placement.ranks, change=change)
        yield Saving(action, resource, size(before) - size(after), after)


def _largest_first(savings: Iterator[Saving]) -> list[Saving]:
    return sorted((saving for saving in savings if saving.saved_bytes > 0), key=lambda saving: -saving.saved_bytes)


def _peak(figures: Estimate) -> int:
    return max(ipu.peak_bytes for ipu in figures.memory.ipus)


def _traffic(link: str, figures: Estimate, wanted: Callable[[DeviceStep, int], bool] = lambda step, times: True) -> int:
    def on_link(transfer: Transfer | None) -> float:
        return next((float(sent) for name, sent in transfer.links.items() if name == link), 0) if transfer else 0

    steps = figures.schedule.main.walk()
    return round(sum(times * on_link(figures.transfers.get(step)) for step, times in steps if wanted(step, times)))


def _is_once_in_a_batch(program: Program, step: DeviceStep, times: int) -> bool:
    """Tell whether a transfer belongs to the update, so that more micro-batches in a batch would not repeat it.

    A PopXL program does not say which of its loops is over micro-batches, so none of its transfers counts.
    """
    return step.site.part == "update" and times <= program.execution.batches


def _in_turn(changes: list[Change], schedule: Schedule) -> None:
    for change in changes:
        change(schedule)


def _buffers(schedule: Schedule) -> set[Buffer]:
    in_steps = (x for step, _ in schedule.main.walk() for x in (*step.reads, *step.writes))
    return {*schedule.state, *schedule.remote.values(), *in_steps}


def _shard(program: Program, schedule: Schedule) -> None:
    """Shard each tensor of optimizer state that is whole, over all the replicas that hold the same value."""
    sizes = {}
    for name, variable in program.variables.items():
        if not variable.sharded and variable.type.size >= variable.grouping.size:
            sizes[name] = variable.grouping.size
            if variable.remote:
                sizes[schedule.remote[variable.remote[0]].name] = variable.grouping.size
    for x in _buffers(schedule):
        if x.kind == "optimizer_state":
            x.shards = sizes.get(x.name, x.shards)
    for step, _ in schedule.main.walk():
        if isinstance(step.op, RemoteOp) and (x := schedule.remote[step.op.buffer]).shards > 1:
            step.operand = x.type.with_shape([shard_length(x.type.size, x.shards)])


def _move_state(off_chip: bool, schedule: Schedule) -> None:
    for x in schedule.state:
        if x.kind == "optimizer_state" and x.type.size > 1:
            x.off_chip = off_chip


def _recompute(schedule: Schedule) -> None:
    """Mark the forward steps of each block that has a backward pass and recomputes nothing yet."""
    for block in schedule.main.nested():
        has_backward = any(step.site.part == "backward" for step in block.steps)
        if has_backward and not any(step.site.recompute for step in block.steps):
            for step in _worth_dropping(block):
                step.site = replace(step.site, recompute=True)


def _worth_dropping(block: Repetition) -> list[DeviceStep]:
    """A pipeline keeps each stage's input. Otherwise n products are cut into √n segments, which keep their inputs."""
    forward = [
        step
        for step in block.steps
        if step.site.part == "forward" and step.writes and all(y.kind == "activation" for y in step.writes)
    ]
    if block.pipelined:
        segments = {step: step.site.stage or 0 for step in forward}
    else:
        count = max(math.isqrt(sum(step.product is not None for step in forward)), 2)
        total, made, segments = sum(step.writes[0].nbytes for step in forward), 0, {}
        for step in forward:
            segments[step] = made * count // max(total, 1)
            made += step.writes[0].nbytes
    last_use = {x: segment for step, segment in segments.items() for x in step.reads}
    final = max(segments.values(), default=0)  # Its backward pass follows at once.
    return [
        step
        for step, segment in segments.items()
        if segment < final and not (step.op.effect or isinstance(step.op, IpuCopy))
        if block.pipelined or all(last_use.get(y, segment) == segment for y in step.writes)
    ]
