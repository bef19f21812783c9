"""Moving work that is the same in every iteration out of loops."""

from __future__ import annotations

from dataclasses import replace

from ipusim.program import Instruction, Region, Repeat, Slot


def hoist_invariants(region: Region) -> Region:
    """Move each op that has no effect, and whose inputs never change, in front of its counted loop.

    A cast or a transpose of the weights is then shared work before the blocks, not repeated in each of them.
    """
    instructions: list[Instruction] = []
    for instruction in region.instructions:
        op = instruction.op
        if isinstance(op, Repeat) and op.count > 0 and not op.conditional:
            instructions += _hoist(instruction, op)
        else:
            instructions.append(instruction)
    return replace(region, instructions=tuple(instructions))


def _hoist(loop: Instruction, op: Repeat) -> list[Instruction]:
    body, carried = op.body, len(op.body.results)
    outside = dict(zip(body.parameters[carried:], loop.inputs[carried:]))
    hoisted, kept = [], []
    targets = {x.inputs[x.op.overwrites or 0] for x in body.instructions if x.op.writes_part}
    for instruction in body.instructions:
        # A result that outgrows its inputs is cheaper to make again than to keep for every replica.
        grows = sum(y.type.size for y in instruction.outputs) > sum(x.type.size for x in instruction.inputs)
        # So are zeros that the loop writes into, which would otherwise be copied.
        is_cheap = grows and (instruction.inputs or not targets.isdisjoint(instruction.outputs))
        movable = not (instruction.op.effect or instruction.regions or is_cheap)
        if movable and all(x in outside for x in instruction.inputs):
            outputs = tuple(Slot(y.type, y.name) for y in instruction.outputs)
            hoisted.append(replace(instruction, inputs=tuple(outside[x] for x in instruction.inputs), outputs=outputs))
            outside.update(zip(instruction.outputs, outputs))
        else:
            kept.append(instruction)
    read = {*(x for instruction in kept for x in instruction.inputs), *body.results}
    fixed = [x for x in outside if x in read]
    body = Region((*body.parameters[:carried], *fixed), tuple(kept), body.results)
    inputs = (*loop.inputs[:carried], *(outside[x] for x in fixed))
    return [*hoisted, replace(loop, op=replace(op, body=body), inputs=inputs)]
