"""A Program as text: stable across processes, and free of source lines and constants' values."""

from __future__ import annotations

from collections.abc import Iterator

from ipusim.program import Instruction, Program, Region, Slot


def listing(program: Program) -> Iterator[tuple[str, Instruction | None]]:
    """Yield lines that determine what the program computes, each with its instruction if it has one."""
    yield f"{program.replicas} replicas, {program.numerics}", None
    for table in (program.variables, program.streams, program.buffers):
        yield from ((repr(item), None) for item in table.values())
    numbers: dict[Slot, int] = {}
    for name, entry in program.entries.items():
        yield f"entry {name} reads {entry.reads} writes {entry.writes}", None
        yield from _region(entry.region, numbers, "  ")


def _region(region: Region, numbers: dict[Slot, int], indent: str) -> Iterator[tuple[str, Instruction | None]]:
    def named(slots: tuple[Slot, ...]) -> str:
        return ", ".join(f"%{numbers.setdefault(slot, len(numbers))}: {slot.type}" for slot in slots)

    yield f"{indent}takes {named(region.parameters)}", None
    for instruction in region.instructions:
        op = instruction.op
        attributes = ", ".join(f"{key}={value!r}" for key, value in vars(op).items() if not isinstance(value, Region))
        yield (
            f"{indent}{named(instruction.outputs)} = {op.name}[{attributes}]({named(instruction.inputs)})",
            instruction,
        )
        for inner in instruction.regions:
            yield from _region(inner, numbers, indent + "  ")
    yield f"{indent}returns {named(region.results)}", None
