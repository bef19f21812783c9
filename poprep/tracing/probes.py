"""Adding a probe after each recorded point of a Program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ipusim.op import Op
from ipusim.ops.creation import Full
from ipusim.ops.debugging import Probe
from ipusim.ops.elementwise import Add, Mul
from ipusim.program import Instruction, Program, Region, Repeat, Slot
from ipusim.site import Site
from ipusim.types import TensorType
from poprep.tracing.outline import Outline

_COUNTER = TensorType((), np.int64)


def with_probes(outline: Outline, entry: str, record: Callable[..., None]) -> Program:
    """Return a Program that calls `record` with a point's number, its value, its iteration and the team.

    Blocks of replicas run loops at their own pace, so each loop carries the number of its iteration as a value.
    """

    def probes(slots: Sequence[Slot], iteration: Slot) -> Iterator[Instruction]:
        for slot in slots:
            if (number := outline.number_of.get(slot)) is not None and outline.points[number].recorded:
                yield Instruction(Probe(partial(record, number)), (slot, iteration), (), outline.points[number].site)

    def probed(region: Region, iteration: Slot) -> list[Instruction]:
        instructions = list(probes(region.parameters, iteration))
        for instruction in region.instructions:
            op: Any = instruction.op
            if isinstance(op, Repeat):
                instruction = counted(instruction, op, iteration, instructions)
            elif instruction.regions:
                sides = {name: given_iteration(x) for name, x in vars(op).items() if isinstance(x, Region)}
                instruction = replace(instruction, op=replace(op, **sides), inputs=(*instruction.inputs, iteration))
            instructions += [instruction, *probes(instruction.outputs, iteration)]
        return instructions

    def given_iteration(region: Region) -> Region:
        iteration = Slot(_COUNTER)
        return Region((*region.parameters, iteration), tuple(probed(region, iteration)), region.results)

    def counted(loop: Instruction, op: Repeat, outer: Slot, before: list[Instruction]) -> Instruction:
        body, carried, iteration = op.body, len(op.body.results), Slot(_COUNTER)
        first = _emit(before, Mul(), outer, _emit(before, Full(_COUNTER, op.count)))
        instructions = probed(body, iteration)
        following = _emit(instructions, Add(), iteration, _emit(instructions, Full(_COUNTER, 1)))
        parameters = (*body.parameters[:carried], iteration, *body.parameters[carried:])
        op = replace(op, body=Region(parameters, tuple(instructions), (*body.results, following)))
        inputs = (*loop.inputs[:carried], first, *loop.inputs[carried:])
        return Instruction(op, inputs, (*loop.outputs, Slot(_COUNTER)), loop.site)

    start: list[Instruction] = []
    zero = _emit(start, Full(_COUNTER, 0))
    region = replace(outline.region, instructions=(*start, *probed(outline.region, zero)))
    return replace(outline.program, entries={**outline.program.entries, entry: replace(outline.entry, region=region)})


def _emit(instructions: list[Instruction], op: Op, *inputs: Slot) -> Slot:
    instructions.append(Instruction(op, inputs, (Slot(_COUNTER),), Site()))
    return instructions[-1].outputs[0]
