"""Computing activations again for the backward pass, where the program asks for that and it saves much memory."""

from __future__ import annotations

from dataclasses import replace

from ipusim.program import Instruction, Region, Slot
from ipusim.types import carrier

_FEWEST_BYTES = 1 << 26
"""Of one replica. Only a few replicas run at a time, so less is not worth a second forward pass."""


def recompute(region: Region) -> Region:
    """Put a copy of each op that is marked for recomputation before the first op of the backward pass that needs it."""
    marked = {
        y: (position, x)
        for position, x in enumerate(region.instructions)
        if x.site.recompute and x.site.part == "forward" and not (x.op.effect or x.regions)
        for y in x.outputs
    }
    saved = (
        {y for x in region.instructions if x.site.part == "backward" for y in x.inputs if y in marked}
        if marked
        else set()
    )
    if (total := sum(map(_bytes, saved))) < _FEWEST_BYTES:
        return region
    copies: dict[Slot, Slot] = {}
    instructions: list[Instruction] = []

    def with_copies(instruction: Instruction) -> Instruction:
        return replace(instruction, inputs=tuple(copies.get(x, x) for x in instruction.inputs))

    for instruction in region.instructions:
        if instruction.site.part != "backward":
            instructions.append(instruction)
            continue
        needed: dict[int, Instruction] = {}
        pending = list(instruction.inputs)
        while pending:
            if (x := pending.pop()) in marked and x not in copies and marked[x][0] not in needed:
                needed[marked[x][0]] = marked[x][1]
                pending += marked[x][1].inputs
        # With no checkpoint to start from, nearly everything would be alive at once again.
        if 4 * sum(_bytes(y) for x in needed.values() for y in x.outputs if y in saved) > 3 * total:
            return region
        for _, original in sorted(needed.items()):
            instructions.append(
                replace(with_copies(original), outputs=tuple(Slot(y.type, y.name) for y in original.outputs))
            )
            copies.update(zip(original.outputs, instructions[-1].outputs))
        instructions.append(with_copies(instruction))
    return replace(region, instructions=tuple(instructions))


def _bytes(x: Slot) -> int:
    return x.type.size * carrier(x.dtype).itemsize
