"""The order in which a device would take a micro-batch's steps, and what a pipeline must stash."""

from __future__ import annotations

from dataclasses import replace

from ipusim.cost.steps import Buffer, DeviceStep, Repetition
from ipusim.ops.transfer import IpuCopy


def accumulate_early(block: Repetition) -> None:
    """Add each gradient to its accumulator as soon as it exists, so that they are never all alive at once."""
    latest: dict[Buffer, int] = {}
    due: dict[DeviceStep, int] = {}
    for index, step in enumerate(block.steps):
        inputs = [latest[x] for x in step.reads if x in latest]
        due[step] = max(inputs, default=-1) if step.site.part == "update" else index
        if due[step] >= 0:
            latest.update(dict.fromkeys(step.writes, due[step]))
    following = len(block.steps)
    for step in reversed(block.steps):  # What needs no gradient, such as reading the accumulator, waits for one.
        following = due[step] = following if due[step] < 0 else due[step]
    block.steps.sort(key=due.__getitem__)


def sort_by_stage_and_phase(block: Repetition) -> None:
    """A step without a stage or phase joins that of the step before it."""
    stage = phase = None
    for step in block.steps:
        stage = stage if step.site.stage is None else step.site.stage
        phase = phase if step.site.phase is None else step.site.phase
        if (stage, phase) != (step.site.stage, step.site.phase):
            step.site = replace(step.site, stage=stage, phase=phase)
    block.steps.sort(key=lambda step: (step.site.stage or 0, step.site.phase or 0))


def find_pipeline(main: Repetition) -> Repetition | None:
    """Return the loop whose steps have pipeline stages, if there is one."""
    loops = (block for block in main.nested() if block is not main)
    return next((block for block in loops if any(step.site.stage is not None for step in block.steps)), None)


def add_stashes(pipeline: Repetition) -> None:
    """What stage s makes and stage t reads needs a ring of t - s + 1 entries: that many micro-batches lie between."""
    made: dict[Buffer, int] = {}
    for outer in pipeline.steps:
        stage = outer.site.stage or 0
        for step in outer.walk():
            for x in () if isinstance(step.op, IpuCopy) else step.reads:
                if stage > made.get(x, stage):
                    x.kind, x.stage, x.entries = "stash", made[x], stage - made[x] + 1
        for y in outer.writes:
            if y.kind in ("activation", "gradient") and (not y.carried or outer.blocks):
                made.setdefault(y, stage)
