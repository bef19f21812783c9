"""Running marked forward steps again in the backward pass."""

from __future__ import annotations

from dataclasses import replace

from ipusim.cost.steps import Buffer, DeviceStep, Repetition
from ipusim.ops.transfer import IpuCopy


def recompute(block: Repetition) -> None:
    """Just before the backward pass first needs a dropped tensor, make it from the nearest ones that were kept."""
    dropped = _dropped(block)
    if not dropped:
        return
    position = {step: index for index, step in enumerate(block.steps)}
    again: dict[Buffer, Buffer] = {}
    steps = []
    for step in block.steps:
        if step.site.part != "forward":
            needed, pending = set(), list(step.reads)
            while pending:
                if (x := pending.pop()) in dropped and x not in again and dropped[x] not in needed:
                    needed.add(dropped[x])
                    pending += dropped[x].reads
            for forward in sorted(needed, key=position.__getitem__):
                writes = tuple(replace(y, off_chip=False) for y in forward.writes)
                site = replace(forward.site, part="backward", stage=step.site.stage, phase=step.site.phase)
                reads = tuple(again.get(x, x) for x in forward.reads)
                steps.append(replace(forward, site=site, reads=reads, writes=writes, repeats_forward=True))
                again.update(zip(forward.writes, writes))
            step.reads = tuple(again.get(x, x) for x in step.reads)
        steps.append(step)
    block.steps = steps


def _dropped(block: Repetition) -> dict[Buffer, DeviceStep]:
    """The outputs of marked steps, except those that a later stage or phase takes as its input."""
    marked = (step for step in block.steps if step.site.recompute and step.site.part == "forward" and not step.blocks)
    dropped = {y: step for step in marked if not any(y.resident or y.carried for y in step.writes) for y in step.writes}
    for step in block.steps:
        if step.site.part == "forward" and not isinstance(step.op, IpuCopy):
            for x in step.reads:
                if x in dropped and (dropped[x].site.stage, dropped[x].site.phase) != (
                    step.site.stage,
                    step.site.phase,
                ):
                    del dropped[x]
    return dropped
