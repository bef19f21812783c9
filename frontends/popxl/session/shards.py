"""Refusing a program that mixes the shards of two groupings.

A shard's type does not say which part of the whole each replica holds. So this follows the parts through the Program,
from the reduce-scatters that cut them and the variables that are loaded with them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.shape import Reshape
from ipusim.ops.transfer import IpuCopy, RemoteLoad, RemoteStore
from ipusim.program import Branch, Instruction, Program, Region, Repeat
from ipusim.site import WEIGHTS_FROM_HOST
from popxl.errors import OpError

_LISTED = 16


class _Parts(NamedTuple):
    numbers: tuple[int, ...]
    """For each replica, the number of the part that it holds."""
    origin: str


_Known = _Parts | None


def check_shards(program: Program) -> None:
    """Raise OpError where a shard meets one of which some replica holds another part, or is gathered out of order."""
    tracker = _Tracker(program)
    state: dict[str, _Known] = {}
    for name in sorted(program.entries, key=lambda name: name != WEIGHTS_FROM_HOST):
        entry = program.entries[name]
        state.update(zip(entry.writes, tracker.through(entry.region, [state.get(x) for x in entry.reads])))


class _Tracker:
    def __init__(self, program: Program) -> None:
        self.buffers: dict[int, _Known] = {}
        for variable in program.variables.values():
            if variable.sharded and variable.remote:
                numbers = variable.grouping.index_of % variable.shards
                self._hold(variable.remote[0], _parts(numbers, f"the variable '{variable.name}'"))
        self.holding_variables = set(self.buffers)

    def through(self, region: Region, arguments: Sequence[_Known]) -> list[_Known]:
        known = dict(zip(region.parameters, arguments))
        for instruction in region.instructions:
            known.update(zip(instruction.outputs, self._outputs(instruction, list(map(known.get, instruction.inputs)))))
        return list(map(known.get, region.results))

    def _outputs(self, instruction: Instruction, inputs: list[_Known]) -> Sequence[_Known]:
        is_shard = any(x.type.meta_shape for x in instruction.inputs)
        match op := instruction.op:
            case ReduceScatter():
                return [_parts(op.grouping.index_of, str(instruction))]
            case AllGather() if is_shard and inputs[0] and max(inputs[0].numbers) + 1 == op.grouping.size:
                _matched(instruction, [inputs[0], _parts(op.grouping.index_of, "the group that gathers it")])
            case AllReduce() if inputs[0]:
                members = np.array(inputs[0].numbers)[op.grouping.members]
                return inputs if (members == members[:, :1]).all() else []
            case RemoteLoad():
                return [self.buffers.get(op.buffer)]
            case RemoteStore() if op.buffer in self.holding_variables:
                _matched(instruction, [self.buffers[op.buffer], inputs[-1]])
            case RemoteStore() if inputs[-1]:
                self._hold(op.buffer, inputs[-1])
            case Elementwise() if is_shard:  # A value that is broadcast, such as a replica's own scalar, is no part.
                shape = instruction.outputs[0].type.shape
                return [_matched(instruction, [x for x, y in zip(inputs, instruction.inputs) if y.type.shape == shape])]
            case Elementwise() | Reshape() | IpuCopy():
                return [_agreed(inputs)]
            case Repeat():
                return self.through(op.body, inputs)
            case Branch():
                return list(map(_agreed, zip(*(self.through(side, inputs[1:]) for side in instruction.regions))))
        return []

    def _hold(self, buffer: int, parts: _Parts) -> None:
        """If a buffer's entries are cut in different ways, nothing is known about what a load gives."""
        held = self.buffers.get(buffer, parts)
        self.buffers[buffer] = held and _agreed([held, parts])


def _parts(numbers: np.ndarray, origin: str) -> _Parts:
    return _Parts(tuple(numbers.tolist()), origin)


def _distinct(values: Sequence[_Known]) -> list[_Parts]:
    return list({parts.numbers: parts for parts in values if parts}.values())


def _agreed(values: Sequence[_Known]) -> _Known:
    found = _distinct(values)
    return found[0] if len(found) == 1 else None


def _matched(instruction: Instruction, values: Sequence[_Known]) -> _Known:
    if len(found := _distinct(values)) > 1:
        first, second = (f"{list(parts.numbers[:_LISTED])} in {parts.origin}" for parts in found[:2])
        raise OpError(
            f"{instruction} mixes the shards of two groupings. The replicas, from 0 on, have the parts {first}, but "
            f"{second}. Give the collective the `group` that the tensor is sharded over."
        )
    return _agreed(values)
