"""Stochastic rounding and dropout as elementwise ops, so that chains can absorb them. `kernels/noise.py` says how."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from ipusim.formats import Overflow
from ipusim.kernels import FEWEST_ELEMENTS
from ipusim.kernels.noise import key_shapes
from ipusim.op import Op
from ipusim.ops.random import (
    KeepMask,
    MaskKeys,
    RoundingKeys,
    RoundWithKeys,
    ScaleKept,
    ScaleKeptByKeys,
    StochasticRound,
)
from ipusim.program import Instruction, Region, Slot
from ipusim.types import FLOAT32, TensorType, carrier


def key_noise(region: Region, overflow: Overflow) -> Region:
    """Replace each `StochasticRound`, and each large dropout, with an op that makes keys and one that applies them.

    All roundings that read one state share the op that makes their keys.
    """
    makers = {y: instruction for instruction in region.instructions for y in instruction.outputs}
    roundings: dict[Slot, list[tuple[StochasticRound, Slot]]] = defaultdict(list)
    for instruction in region.instructions:
        if isinstance(instruction.op, StochasticRound):
            roundings[instruction.inputs[1]].append((instruction.op, instruction.inputs[0]))
    instructions: list[Instruction] = []
    keys_of: dict[Slot, Iterator[Slot]] = {}
    for instruction in region.instructions:
        op, inputs, site = instruction.op, instruction.inputs, instruction.site
        if isinstance(op, StochasticRound):
            x, state = inputs
            if state not in keys_of:
                making = RoundingKeys(tuple((own.salt, y.shape, own.dtype) for own, y in roundings[state]))
                keys = tuple(key for _, y in roundings[state] for key in _keys_for(y))
                instructions.append(Instruction(making, (state,), keys, site.changed(recompute=False)))
                keys_of[state] = iter(keys)
            applying = RoundWithKeys(op.dtype, overflow)
            instruction = replace(instruction, op=applying, inputs=(x, *islice(keys_of[state], 2)))
        elif isinstance(op, ScaleKept) and (maker := makers.get(inputs[1])) and _suits_keys(maker.op, inputs[0]):
            mask, keys = maker.op, _keys_for(inputs[0])
            assert isinstance(mask, KeepMask)
            instructions.append(Instruction(MaskKeys(mask.shape), maker.inputs[:1], keys, site))
            instruction = replace(instruction, op=ScaleKeptByKeys(mask.threshold, op.scale), inputs=(inputs[0], *keys))
        instructions.append(instruction)
    return replace(region, instructions=tuple(instructions))


def _keys_for(x: Slot) -> tuple[Slot, ...]:
    return tuple(Slot(TensorType(shape, FLOAT32)) for shape in key_shapes(x.shape))


def _suits_keys(mask: Op, x: Slot) -> bool:
    is_large = x.type.size >= FEWEST_ELEMENTS and carrier(x.dtype) == FLOAT32
    return is_large and isinstance(mask, KeepMask) and mask.shape == x.shape and mask.threshold < 2**32
