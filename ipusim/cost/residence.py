"""Tensors that are on chip, or whole, only while they are in use, and the transfers that this takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from ipusim.cost.steps import Buffer, DeviceStep, Repetition, Schedule
from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter
from ipusim.ops.transfer import RemoteLoad, RemoteStore
from ipusim.site import Site
from poprep_collectives import Grouping
from poprep_collectives.shards import shard_length

NO_BUFFER = -1
"""The remote buffer of a transfer that the Program does not spell out."""

Transfers = Callable[[Buffer, Buffer, list[DeviceStep]], tuple[list[DeviceStep], list[DeviceStep]]]
"""Given a tensor, its copy for one period and the steps that use it, return the steps to run before and after."""


def stream_off_chip(schedule: Schedule) -> None:
    """Load each off-chip tensor for each period that reads it, and store it after each that writes it."""
    periods = Counter(x for block in schedule.main.nested() for x, _ in _uses(block, lambda x: x.off_chip))
    for x, count in periods.items():
        x.off_chip = x.resident or count > 1
    schedule.parked = [x for x in periods if x.off_chip and not x.resident]

    def transfers(x: Buffer, local: Buffer, steps: list[DeviceStep]) -> tuple[list[DeviceStep], list[DeviceStep]]:
        is_read, is_written = any(x in step.reads for step in steps), any(x in step.writes for step in steps)
        type = x.type.with_shape([shard_length(x.type.size, x.shards)])
        first, last = (replace(step.site, ipu=x.ipu) for step in (steps[0], steps[-1]))
        load = DeviceStep(RemoteLoad(NO_BUFFER, type), first, (), (local,), type, x.name)
        store = DeviceStep(RemoteStore(NO_BUFFER), last, (local,), (), type, x.name)
        return [load] * (is_read and (x.resident or not is_written)), [store] * is_written

    for block in schedule.main.nested():
        _copy_for_each_period(block, lambda x: x.off_chip, transfers)


def gather_in_each_phase(main: Repetition) -> None:
    """The Program gathers a sharded weight once in a batch. A phased device keeps it whole for one phase only."""
    gathers = {
        step.writes[0]: step
        for step, _ in main.walk()
        if isinstance(step.op, AllGather) and step.site.phase is not None and step.site.part == "forward"
        if step.writes[0].kind == "weight" and not step.writes[0].resident
    }

    def transfers(x: Buffer, local: Buffer, steps: list[DeviceStep]) -> tuple[list[DeviceStep], list[DeviceStep]]:
        return [replace(gathers[x], site=replace(steps[0].site, ipu=x.ipu), writes=(local,))], []

    moved = set(gathers.values())
    for block in main.nested():
        block.steps = [step for step in block.steps if step not in moved]
        _copy_for_each_period(block, gathers.__contains__, transfers)


def scatter_into_accumulators(main: Repetition) -> None:
    """A sharded accumulator takes a reduce-scatter in each micro-batch, which leaves less to reduce after them."""
    reductions = {
        step.reads[0]: (step, step.op)
        for step, _ in main.walk()
        if isinstance(step.op, AllReduce | ReduceScatter) and len(step.reads) == 1 and step.reads[0].shards > 1
    }
    replaced: dict[DeviceStep, list[DeviceStep]] = {}
    for x, (step, op) in reductions.items():
        within, across = op.grouping.split(x.shards), _same_shard(op.grouping, x.shards)
        shard = x.type.with_shape([shard_length(x.type.size, x.shards)])
        replaced[step] = [replace(step, op=replace(op, grouping=across), operand=shard)]
        if isinstance(op, AllReduce):
            replaced[step].append(replace(step, op=AllGather(within), operand=shard))
        reductions[x] = step, ReduceScatter(within)
    for step, _ in main.walk():
        for x in (x for x in step.writes if x in reductions and x in step.reads and not step.blocks):
            replaced[step] = [DeviceStep(reductions[x][1], step.site, step.reads, (), x.type, x.name), step]
    for block in main.nested():
        block.steps = [new for step in block.steps for new in replaced.get(step, [step])]


def _same_shard(grouping: Grouping, shards: int) -> Grouping:
    """Group the members of each group that hold the same shard."""
    numbers: dict[int, int] = {}
    holdings = grouping.group_of * shards + grouping.index_of % shards
    return Grouping(numbers.setdefault(holding, len(numbers)) for holding in holdings.tolist())


def _period(site: Site) -> Hashable:
    return (site.stage, site.part) if site.phase is None else site.phase


def _uses(block: Repetition, wanted: Callable[[Buffer], bool]) -> dict[tuple[Buffer, Hashable], list[DeviceStep]]:
    uses = defaultdict(list)
    for step in block.steps:
        for x in filter(wanted, dict.fromkeys((*step.reads, *step.writes))):
            uses[x, _period(step.site)].append(step)
    return uses


def _copy_for_each_period(block: Repetition, wanted: Callable[[Buffer], bool], transfers: Transfers) -> None:
    before: dict[DeviceStep, list[DeviceStep]] = defaultdict(list)
    after: dict[DeviceStep, list[DeviceStep]] = defaultdict(list)
    for (x, _), steps in _uses(block, wanted).items():
        kind = "activation" if x.kind == "stash" else x.kind
        local = replace(x, kind=kind, resident=False, off_chip=False, entries=1)
        first, last = transfers(x, local, steps)
        before[steps[0]] += first
        after[steps[-1]] += last
        for step in steps:
            step.reads, step.writes = _swapped(step.reads, x, local), _swapped(step.writes, x, local)
    block.steps = [new for step in block.steps for new in (*before.get(step, ()), step, *after.get(step, ()))]


def _swapped(buffers: Collection[Buffer], old: Buffer, new: Buffer) -> tuple[Buffer, ...]:
    return tuple(new if x is old else x for x in buffers)
