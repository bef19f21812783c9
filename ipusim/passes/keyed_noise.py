"""Stochastic rounding and dropout as elementwise ops, so that chains can absorb them. `kernels/noise.py` says how."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipusim.formats import Overflow
from ipusim.kernels import FEWEST_ELEMENTS
from ipusim.kernels.noise import key_shapes
from ipusim.op import Op
from ipusim.ops.random import (
    JoinSeed,
    KeepMask,
    MaskKeys,
    RoundingKeys,
    RoundWithKeys,
    RoundWithSeed,
    ScaleKept,
    ScaleKeptByKeys,
    StochasticRound,
)
from ipusim.program import Instruction, Region, Slot
from ipusim.types import FLOAT32, TensorType, carrier


def key_noise(region: Region, overflow: Overflow) -> Region:
    """Replace each `StochasticRound`, and each large dropout, with an op that makes keys and one that applies them."""
    makers = {y: instruction for instruction in region.instructions for y in instruction.outputs}
    instructions: list[Instruction] = []

    def split(instruction: Instruction, seed: Slot, making: Op, applying: Op) -> None:
        x = instruction.inputs[0]
        keys = tuple(Slot(TensorType(shape, FLOAT32)) for shape in key_shapes(x.shape))
        instructions.append(Instruction(making, (seed,), keys, instruction.site))
        instructions.append(replace(instruction, op=applying, inputs=(x, *keys)))

    for instruction in region.instructions:
        op, inputs = instruction.op, instruction.inputs
        if isinstance(op, StochasticRound) and 0 < inputs[0].type.size < FEWEST_ELEMENTS:
            seed, rounding = Slot(TensorType((), np.uint64)), RoundWithSeed(op.salt, RoundWithKeys(op.dtype, overflow))
            instructions.append(Instruction(JoinSeed(), inputs[1:], (seed,), instruction.site))
            instructions.append(replace(instruction, op=rounding, inputs=(inputs[0], seed)))
        elif isinstance(op, StochasticRound):
            keys = RoundingKeys(op.salt, inputs[0].shape, op.dtype)
            split(instruction, inputs[1], keys, RoundWithKeys(op.dtype, overflow))
        elif isinstance(op, ScaleKept) and (maker := makers.get(inputs[1])) and _suits_keys(maker.op, inputs[0]):
            mask = maker.op
            assert isinstance(mask, KeepMask)
            split(instruction, maker.inputs[0], MaskKeys(mask.shape), ScaleKeptByKeys(mask.threshold, op.scale))
        else:
            instructions.append(instruction)
    return replace(region, instructions=tuple(instructions))


def _suits_keys(mask: Op, x: Slot) -> bool:
    is_large = x.type.size >= FEWEST_ELEMENTS and carrier(x.dtype) == FLOAT32
    return is_large and isinstance(mask, KeepMask) and mask.shape == x.shape and mask.threshold < 2**32
