"""Undoing what a Program does only for the simulator's sake."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ipusim.ops.collective import AllGather, AllReduce
from ipusim.ops.elementwise import Mul
from ipusim.ops.random import StochasticRound
from ipusim.ops.shape import ReduceSum, Reshape
from ipusim.ops.slicing import Slice
from ipusim.passes.prune import prune
from ipusim.program import Instruction, Region, Slot


def as_on_device(region: Region) -> Region:
    """Rewrite one region, not those nested in it."""
    return _with_sharded_norms(_with_rounding_in_ops(prune(region)))


def _with_rounding_in_ops(region: Region) -> Region:
    """An IPU rounds stochastically as it writes a float16 result, so no float32 one ever exists."""
    rounded = {i.inputs[0]: i.outputs[0] for i in region.instructions if isinstance(i.op, StochasticRound)}
    if not rounded:
        return region
    kept = (i for i in region.instructions if not isinstance(i.op, StochasticRound))
    instructions = (replace(i, outputs=tuple(rounded.get(y, y) for y in i.outputs)) for i in kept)
    return replace(region, instructions=tuple(instructions))


def _with_sharded_norms(region: Region) -> Region:
    """An optimizer gathers shards to take a norm in a fixed order. A device all-reduces the shards' sums of squares."""
    producers = {y: i for i in region.instructions for y in i.outputs}
    uses = Counter([*region.results, *(x for i in region.instructions for x in set(i.inputs))])
    replaced: dict[Instruction, list[Instruction]] = {}
    for total in region.instructions:
        if not (isinstance(total.op, ReduceSum) and total.site.part == "update" and total.outputs[0].type.size == 1):
            continue
        chain, x = [], total.inputs[0]
        while uses[x] == 1 and (link := producers.get(x)) and len(set(link.inputs)) == 1:
            chain.append(link)
            x = link.inputs[0]
            if not isinstance(link.op, Mul | Reshape | Slice):
                break
        if chain and isinstance(chain[0].op, Mul) and isinstance(gather := chain[-1].op, AllGather):
            squares, own = Slot(x.type, x.name), Slot(total.outputs[0].type, f"norm of {x.name}")
            replaced |= {link: [] for link in chain}
            replaced[total] = [
                replace(chain[0], inputs=(x, x), outputs=(squares,)),
                replace(total, inputs=(squares,), outputs=(own,)),
                replace(total, op=AllReduce(gather.grouping), inputs=(own,)),
            ]
    return replace(region, instructions=tuple(new for i in region.instructions for new in replaced.get(i, [i])))
