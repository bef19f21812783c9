"""What passes have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ipusim.program import Instruction, Region, Slot

Pass = Callable[[Region], Region]


def everywhere(rewrite: Pass, region: Region) -> Region:
    """Apply `rewrite` to the innermost regions first, and to `region` last."""

    def visit(instruction: Instruction) -> Instruction:
        op: Any = instruction.op
        nested = {name: everywhere(rewrite, value) for name, value in vars(op).items() if isinstance(value, Region)}
        return replace(instruction, op=replace(op, **nested))

    return rewrite(replace(region, instructions=tuple([visit(x) if x.op.regions else x for x in region.instructions])))


def use_counts(region: Region) -> Counter[Slot]:
    return Counter([*(x for instruction in region.instructions for x in instruction.inputs), *region.results])
