"""What is known of each value of a run: on which replicas it is equal, and over which it has been summed.

Like the varying axes that JAX's `shard_map` tracks, facts flow from an op's inputs to its results. Where the run
recorded a digest, that replaces the estimate of which replicas are equal.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ipusim.engine.exchange import reduces, result_sharing
from ipusim.engine.rows import Sharing
from ipusim.engine.team import Team
from ipusim.ops.collective import AllGather, AllReduce, Collective, ReduceScatter
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.random import KeepMask, Sample, StochasticRound
from ipusim.ops.shape import Reshape, Transpose
from ipusim.ops.slicing import Slice
from ipusim.ops.transfer import HostLoad, IpuCopy, RemoteLoad, RemoteStore
from ipusim.program import Branch, Instruction, Region, Repeat, Slot
from poprep.tracing.outline import Outline
from poprep.tracing.record import Record
from poprep_collectives import Operator

_KEEP_SUMS = (Elementwise, Reshape, Transpose, Slice, IpuCopy, Collective, StochasticRound)


@dataclass(frozen=True)
class Partial:
    """A product along an axis that is cut between replicas, which has yet to be summed over them."""

    product: Instruction
    peers: Sharing
    """Replicas with the same data, whose terms make one sum."""
    terms: Sharing
    """Which of them hold the same term."""
    reduction: Instruction | None = None
    """The last one that it has been through, and that left terms out."""


@dataclass(frozen=True)
class Fact:
    equal: Sharing
    """For a shard, the replicas whose shards are cut from equal tensors."""
    data: Sharing | None = None
    """The replicas that make it from the same inputs of the host, or None if it depends on none."""
    weights: frozenset[str | int] = frozenset()
    """If it depends on no input, the variables that it is made from, by their keys in `Outline.variables`."""
    noise: Instruction | None = None
    """If it depends on no input, the random op that it is made from."""
    is_gradient: bool = False
    is_shard: bool = False
    sums: tuple[Instruction, ...] = ()
    """The reductions over replicas that it has been through since its last product, or the like."""
    partial: Partial | None = None
    maker: Instruction | None = None


class FactFlow:
    """Visits a run's instructions in order. A subclass looks at each in `check`, and at each new state in `stored`."""

    def __init__(self, outline: Outline, record: Record) -> None:
        self.outline, self.record = outline, record
        self.team = Team(np.arange(record.replicas), 0)
        self.first: dict[str | int, Fact] = {}
        """Each variable as the run read it."""
        self._buffers: dict[int, Fact] = {}

    def check(self, instruction: Instruction, inputs: list[Fact], result: Fact) -> Fact:
        return result

    def stored(self, key: str | int, fact: Fact) -> None:
        """Look at a variable's new value."""

    def run(self) -> None:
        entry, region = self.outline.entry, self.outline.region
        results = self._region(region, [self._state(key, slot) for key, slot in zip(entry.reads, region.parameters)])
        for key, fact in zip(entry.writes, results):
            if key in self.first:
                self.stored(key, fact)

    def _state(self, key: str | int, slot: Slot) -> Fact:
        if not (variable := self.outline.variables.get(key)):
            return self._observed(slot, Fact(self.team.distinct))
        own = frozenset([key] if variable.role == "weight" else [])
        fact = Fact(Sharing.of(variable.grouping.group_of), weights=own, is_shard=variable.sharded)
        return self.first.setdefault(key, self._observed(slot, fact))

    def _observed(self, slot: Slot, fact: Fact) -> Fact:
        number = self.outline.number_of.get(slot)
        # Small masks may be equal by chance, and the shards of one tensor always differ.
        if number is None or fact.noise or fact.is_shard or not self.record.points[number].recorded:
            return fact
        return replace(fact, equal=self.record.sharing(number))

    def _region(self, region: Region, arguments: Sequence[Fact]) -> list[Fact]:
        facts = dict(zip(region.parameters, arguments))
        for instruction in region.instructions:
            inputs = [facts[x] for x in instruction.inputs]
            if isinstance(op := instruction.op, Repeat):
                results = self._loop(op, inputs)
            elif isinstance(op, Branch):
                sides = zip(self._region(op.then, inputs[1:]), self._region(op.otherwise, inputs[1:]))
                results = [_either(a, b, inputs[0]) for a, b in sides]
            else:
                results = self._results(instruction, inputs)
            facts.update(zip(instruction.outputs, results))
        return [facts[x] for x in region.results]

    def _loop(self, op: Repeat, inputs: list[Fact]) -> list[Fact]:
        """A second pass follows activations from one iteration into the next. Weights enter both alike."""
        results = self._region(op.body, inputs) if op.count else inputs[: len(op.body.results)]
        if op.count > 1 and any(x.data for x in inputs[: len(results)]):
            again = [new if old.data else old for old, new in zip(inputs, results)]
            results = self._region(op.body, [*again, *inputs[len(again) :]])
        return results

    def _results(self, instruction: Instruction, inputs: list[Fact]) -> list[Fact]:
        op, outputs = instruction.op, instruction.outputs
        if isinstance(op, HostLoad):
            loaded = self._observed(outputs[0], Fact(self.team.distinct))
            return [replace(loaded, data=loaded.equal), Fact(self.team.same)]
        if isinstance(op, RemoteLoad):
            is_stored = op.buffer in self._buffers and op.buffer not in self.outline.variables
            return [
                self._observed(outputs[0], self._buffers[op.buffer])
                if is_stored
                else self._state(op.buffer, outputs[0])
            ]
        if isinstance(op, RemoteStore):
            self._buffers[op.buffer] = inputs[1]
            if op.buffer in self.first:
                self.stored(op.buffer, inputs[1])
            return []
        result = self.check(instruction, inputs, self._derived(instruction, inputs)) if outputs else None
        return [self._observed(y, result) for y in outputs if result]

    def _derived(self, instruction: Instruction, inputs: list[Fact]) -> Fact:
        op, same = instruction.op, self.team.same
        if isinstance(op, KeepMask | Sample):
            return Fact(inputs[0].equal, noise=instruction)
        equal = self.team.distinct if isinstance(op, ReplicaIndex) else _joined((x.equal for x in inputs), same)
        data = _joined((x.data for x in inputs if x.data), same) if any(x.data for x in inputs) else None
        is_shard, sums = any(x.is_shard for x in inputs), ()
        if isinstance(op, _KEEP_SUMS):
            large = (x for x, slot in zip(inputs, instruction.inputs) if slot.type.size > 1)
            sums = tuple(dict.fromkeys(earlier for x in large for earlier in x.sums))  # type: ignore[assignment]
        if isinstance(op, Collective):
            equal, data = (x and self._after(op, x, is_shard) for x in (equal, data))  # type: ignore[assignment]
            is_shard = op.sharding if isinstance(op, ReduceScatter) else is_shard and not isinstance(op, AllGather)
        return Fact(
            equal,
            data,
            frozenset() if data else frozenset().union(*(x.weights for x in inputs)),
            None if data else next((x.noise for x in inputs if x.noise), None),
            instruction.site.part != "forward" or any(x.is_gradient for x in inputs),
            is_shard,
            (*sums, instruction) if is_sum(instruction) else sums,
            maker=instruction,
        )

    def _after(self, op: Collective, before: Sharing, is_shard: bool) -> Sharing:
        """Cutting a tensor into shards, or gathering them, does not change which tensor it is."""
        if isinstance(op, ReduceScatter) and op.sharding:
            op = AllReduce(op.grouping, op.operator)
        return before if is_shard and isinstance(op, AllGather) else result_sharing(op, before, self.team)


def is_sum(instruction: Instruction) -> bool:
    """Tell whether it adds or averages over more than one replica."""
    op = instruction.op
    return reduces(op) and op.operator in (Operator.ADD, Operator.MEAN) and op.grouping.size > 1  # type: ignore[attr-defined]


def split_group(groups: Sharing, values: Sharing) -> np.ndarray | None:
    """Return the members of the first group within which the values differ, if there is one."""
    differs = values.row_of != values.row_of[groups.first[groups.row_of]]
    return np.flatnonzero(groups.row_of == groups.row_of[differs.argmax()]) if differs.any() else None


def _joined(sharings: Iterable[Sharing], same: Sharing) -> Sharing:
    return reduce(Sharing.join, sharings, same)


def _either(a: Fact, b: Fact, condition: Fact) -> Fact:
    richer = a if a.data or not b.data else b
    return replace(richer, equal=a.equal.join(b.equal).join(condition.equal))
