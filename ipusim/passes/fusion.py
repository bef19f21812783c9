"""Finding the chains of elementwise ops in a region."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import takewhile, zip_longest

import numpy as np

from ipusim.formats import Overflow
from ipusim.kernels import FEWEST_ELEMENTS, SHORTEST_LINE
from ipusim.op import Op
from ipusim.ops.elementwise import Cast, Elementwise, Predicate, Ufunc
from ipusim.passes.chains import CACHED_ELEMENTS, Chain, CompiledChain, Link
from ipusim.passes.rewriting import use_counts
from ipusim.program import Instruction, Region, Slot
from ipusim.types import BOOL, FLOAT32, Shape, carrier

_LONGEST_CHAIN = 64


def fuse_elementwise(region: Region, overflow: Overflow) -> Region:
    """Merge each elementwise op into its reader, if that is its only one, is elementwise and has the same shape.

    A chain has one result, so its rows are shared exactly as that result's would have been.
    """
    uses = use_counts(region)
    chains: dict[Slot, list[Instruction]] = {}
    for instruction in filter(_is_fusable, region.instructions):
        (result,) = instruction.outputs
        members: list[Instruction] = []
        for x in instruction.inputs:
            if (
                x in chains
                and uses[x] == 1
                and x.shape == result.shape
                and len(members) + len(chains[x]) < _LONGEST_CHAIN
                and (x.type.size < FEWEST_ELEMENTS or _suits_loop(chains[x][-1]) == _suits_loop(instruction))
            ):
                members += chains.pop(x)
        chains[result] = [*members, instruction]
    numbers: dict[Slot, Instruction] = {}
    instructions = [
        _chain(chains[instruction.outputs[0]], overflow, numbers) if _is_fusable(instruction) else instruction
        for instruction in region.instructions
        if not _is_fusable(instruction) or instruction.outputs[0] in chains
    ]
    if numbers:  # Each cast follows its input at once, so that it interrupts no run of compiled ops.
        first = [numbers[x] for x in region.parameters if x in numbers]
        instructions = first + [y for x in instructions for y in (x, *(numbers[z] for z in x.outputs if z in numbers))]
    return replace(region, instructions=tuple(instructions))


def _is_fusable(instruction: Instruction) -> bool:
    return isinstance(instruction.op, Elementwise) and not instruction.op.effect and len(instruction.outputs) == 1


def _chain(members: list[Instruction], overflow: Overflow, numbers: dict[Slot, Instruction]) -> Instruction:
    """Kernels read only floats, so `numbers` gets a cast of each boolean input of a compiled chain."""
    last = members[-1]
    shape, dtypes = last.outputs[0].shape, {x.dtype for member in members for x in (*member.inputs, *member.outputs)}
    is_large = math.prod(shape) >= FEWEST_ELEMENTS and last.outputs[0].dtype != BOOL
    compiled = is_large and all(map(_suits_loop, members))
    has_formula = compiled or (BOOL not in dtypes and all(map(_has_formula, members)))
    if len(members) == 1 and not has_formula and math.prod(shape) <= CACHED_ELEMENTS:
        return last
    made = {member.outputs[0]: member for member in members}
    read = dict.fromkeys(x for member in members for x in member.inputs if x not in made)
    inputs = tuple(sorted(read, key=lambda x: x.shape != shape))  # The first is the one that may be overwritten.
    index = {slot: number for number, slot in enumerate([*inputs, *made])}
    links = []
    for result, member in made.items():
        op, dtype = member.op, carrier(result.dtype)
        assert isinstance(op, Elementwise)
        # Only a ufunc is sure to return new memory; a cast, say, may return its input.
        fresh = (index[x] for x in member.inputs if x in made and _ufunc(made[x].op) and carrier(x.dtype) == dtype)
        rounds_to = result.dtype if dtype != result.dtype and not op.exact else None
        links.append(Link(op, tuple(index[x] for x in member.inputs), dtype, rounds_to, _ufunc(op), next(fresh, None)))
    for x in (x for x in inputs if compiled and x.dtype == BOOL and x not in numbers):
        numbers[x] = Instruction(Cast(FLOAT32), (x,), (Slot(x.type.with_dtype(FLOAT32)),), last.site)
    inputs = tuple(numbers[x].outputs[0] if compiled and x in numbers else x for x in inputs)
    chain = (CompiledChain if compiled else Chain)(tuple(links), shape, overflow, has_formula)
    return Instruction(chain, inputs, last.outputs, last.site)


def _has_formula(member: Instruction) -> bool:
    """A subclass may compute something else than the formula that it inherits."""
    (result,) = member.outputs
    return (
        "formula" in vars(type(member.op))
        and all(carrier(x.dtype) in (FLOAT32, BOOL) for x in (result, *member.inputs))
        and (result.dtype != BOOL or isinstance(member.op, Predicate))
    )


def _suits_loop(member: Instruction) -> bool:
    lines = (_line_length(x.shape, member.outputs[0].shape) for x in member.inputs)
    return _has_formula(member) and all(length >= SHORTEST_LINE for length in lines)


def _line_length(operand: Shape, result: Shape) -> int:
    """The elements at the end of `result` along which the operand is either contiguous or constant."""
    pairs = [(own, length) for own, length in zip_longest(operand[::-1], result[::-1], fillvalue=1) if length != 1]
    return math.prod(length for _, length in takewhile(lambda pair: (pair[0] == 1) == (pairs[0][0] == 1), pairs))


def _ufunc(op: Op) -> np.ufunc | None:
    return op.ufunc if isinstance(op, Ufunc) and type(op).compute is Ufunc.compute else None
