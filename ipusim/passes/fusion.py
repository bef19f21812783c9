"""Chains of elementwise ops as one instruction, run in pieces that fit in cache and spread over the pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ipusim.formats import Overflow, carrier, round_to
from ipusim.op import Op
from ipusim.ops.elementwise import Elementwise, Ufunc, aligned
from ipusim.passes.rewriting import use_counts
from ipusim.pool import map_shares
from ipusim.program import Instruction, Region, Slot
from ipusim.types import Shape

_PIECE_ELEMENTS = 1 << 17
_CACHED_ELEMENTS = 1 << 18
_LONGEST_CHAIN = 64


class Link(NamedTuple):
    """One op of a chain. Its operands index the chain's inputs, followed by the results of the earlier links."""

    op: Elementwise
    operands: tuple[int, ...]
    carrier: np.dtype
    rounds_to: np.dtype | None
    ufunc: np.ufunc | None
    reusable: int | None
    """An operand that an earlier link allocated, which this one may overwrite."""


class Chain(Op):
    """Each result but the last is read once, by a later link."""

    links: tuple[Link, ...]
    shape: Shape
    overflow: Overflow
    overwrites = 0
    exact = True  # The links do their own rounding.

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        shape = (max(map(len, inputs)), *self.shape)
        if math.prod(shape) <= _CACHED_ELEMENTS:
            return self._compute(aligned(inputs), None)
        return self._fill(np.empty(shape, self.links[-1].carrier), inputs)

    def run_in_place(self, *inputs: np.ndarray) -> np.ndarray:
        return self.run(*inputs) if inputs[0].size <= _CACHED_ELEMENTS else self._fill(inputs[0], inputs)

    def _fill(self, result: np.ndarray, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
        arrays = aligned(inputs)

        def compute(pieces: Sequence[tuple[slice, ...]]) -> None:
            for piece in pieces:
                parts = [x[tuple(s if n > 1 else slice(None) for s, n in zip(piece, x.shape))] for x in arrays]
                out = result[piece]
                if (computed := self._compute(parts, out)) is not out:
                    out[...] = computed

        map_shares(compute, _pieces(result.shape))
        return result

    def _compute(self, values: list[np.ndarray], out: np.ndarray | None) -> np.ndarray:
        """Append each link's result to `values`. The last goes straight into `out` if its op allows."""
        for link in self.links:
            op, operands, dtype, rounds_to, ufunc, reusable = link
            arguments = [values[index] for index in operands]
            if ufunc and out is not None and link is self.links[-1]:
                result = ufunc(*arguments, out=out, casting="unsafe")
            elif ufunc and reusable is not None and all(len(x) <= len(values[reusable]) for x in arguments):
                result = ufunc(*arguments, out=values[reusable], casting="unsafe")
            else:
                result = np.asarray(op.compute(*arguments), dtype, order="C")
            values.append(result if rounds_to is None else round_to(result, rounds_to, self.overflow))
        return values[-1]


def fuse_elementwise(region: Region, overflow: Overflow) -> Region:
    """Afterwards an elementwise op absorbs each same-shaped elementwise op that only it reads.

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
            ):
                members += chains.pop(x)
        chains[result] = [*members, instruction]
    instructions = [
        _chain(chains[instruction.outputs[0]], overflow) if _is_fusable(instruction) else instruction
        for instruction in region.instructions
        if not _is_fusable(instruction) or instruction.outputs[0] in chains
    ]
    return replace(region, instructions=tuple(instructions))


def _is_fusable(instruction: Instruction) -> bool:
    return isinstance(instruction.op, Elementwise) and not instruction.op.effect and len(instruction.outputs) == 1


def _chain(members: list[Instruction], overflow: Overflow) -> Instruction:
    last = members[-1]
    shape = last.outputs[0].shape
    if len(members) == 1 and math.prod(shape) <= _CACHED_ELEMENTS:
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
    return replace(last, op=Chain(tuple(links), shape, overflow), inputs=inputs)


def _ufunc(op: Op) -> np.ufunc | None:
    return op.ufunc if isinstance(op, Ufunc) and type(op).compute is Ufunc.compute else None


def _pieces(shape: Shape) -> list[tuple[slice, ...]]:
    """Cut an array into contiguous pieces of at most `_PIECE_ELEMENTS`."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _PIECE_ELEMENTS)
    step = _PIECE_ELEMENTS // math.prod(shape[axis + 1 :])
    return [
        (*(slice(i, i + 1) for i in outer), slice(start, start + step))
        for outer in np.ndindex(shape[:axis])
        for start in range(0, shape[axis], step)
    ]
