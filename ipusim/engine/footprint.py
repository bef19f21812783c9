"""How many replicas to run together, judged by the memory that each touches. The choice changes no bit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ipusim.engine.deferring import MOST_STEPS
from ipusim.engine.rows import Sharing
from ipusim.ops.shape import Reshape
from ipusim.passes.deferral import term_floats
from ipusim.program import Instruction, Repeat, Slot
from ipusim.types import carrier

_THREADED_OP_BYTES = 1 << 16  # Below this in an average op, threads lose more to the GIL than they gain.
_WAVE_BYTES = 1 << 28
_CACHED_WEIGHT_BYTES = 1 << 23
_STEPS_PER_TERM = 3  # Its own, a rounding, and an addition to the total.


@dataclass(frozen=True)
class Footprint:
    """All but `shared` are in bytes for one replica."""

    largest: int
    """The largest tensor that differs between replicas."""
    average: int
    own: int
    """What the ops read and write of those tensors."""
    shared: int
    """What their arithmetic reads of tensors that several replicas share, such as weights."""
    reread: int
    """What recurrent layers read of those again, after their first time step."""
    terms: int
    """What deferred gradients keep until they are summed."""
    gradients: int
    """The size of those, once computed."""
    kept: int
    """The results that are needed for all replicas at once."""
    made: int
    """All results."""

    @staticmethod
    def of(
        instructions: Sequence[Instruction],
        sharing: Mapping[Slot, Sharing],
        deferred: Collection[Slot],
        inputs: Iterable[Slot],
        kept: Iterable[Slot],
    ) -> Footprint:
        weights = _weights(instructions, {x for x in inputs if sharing[x].count < sharing[x].replicas})
        weights = {x for x in weights if sharing[x].count < sharing[x].replicas}  # A loop may make one differ.

        def sizes(slots: Iterable[Slot], are_shared: bool = False) -> list[int]:
            chosen = (x for x in slots if x not in deferred and (sharing[x].count == 1 or x in weights) == are_shared)
            return [x.type.size * carrier(x.dtype).itemsize * (sharing[x].count if are_shared else 1) for x in chosen]

        runs = list(_repeated(instructions, 1))
        own = sizes(x for instruction, _ in runs for x in (*instruction.inputs, *instruction.outputs))
        work = [i for i, _ in runs if not i.regions and not isinstance(i.op, Reshape)]
        sources = [(i, times) for i, times in runs if term_floats(i) and i.outputs[0] in deferred]
        gradients = sum(4 * i.outputs[0].type.size for i, _ in sources)
        return Footprint(
            largest=max(own, default=0),
            average=sum(own) // max(1, len(own)),
            own=sum(sizes(x for i in work for x in (*i.inputs, *i.outputs))),
            shared=sum(sizes((x for i in work if not i.op.exact for x in i.inputs), True)),
            reread=sum((count - 1) * sum(sizes(i.inputs, True)) for i in work if (count := i.time_steps) > 1),
            terms=sum(4 * _held_floats(i, times) for i, times in sources),
            gradients=gradients,
            kept=sum(sizes(kept)),
            made=sum(sizes(x for i, times in runs if not isinstance(i.op, Reshape) for x in i.outputs * min(times, 2))),
        )

    def cut(self, units: int, unit_size: int, block_bytes: int, threads: int) -> tuple[int, int]:
        """Return how many units go in a block and in a wave. Each is a power of two, or at least `units`."""
        per_wave = max(_WAVE_BYTES, 3 * self.gradients // 2) // max(1, self.terms * unit_size)
        # An average op on a quarter of `block_bytes` hides Python's cost, so a larger block would only take memory.
        per_block = block_bytes // (max(1, 4 * self.average, self.largest) * unit_size)
        per_block = max(per_block, 4 * self.reread // max(1, self.own * unit_size))  # Its replicas share each read.
        if self.average * units * unit_size >= _THREADED_OP_BYTES * threads:
            per_block = min(per_block, units // threads)
        if self.shared > _CACHED_WEIGHT_BYTES:  # Each block reads the weights from memory again.
            per_block = max(per_block, _power_of_two(4 * self.shared // max(1, self.own * unit_size)))
        if max(self.largest, self.kept // 8) * unit_size * units > block_bytes and 2 * self.kept >= self.made:
            per_block = units  # Blocks would save little memory, and copy much. An optimizer's step on shards is such.
        per_wave, per_block = (n if n >= units else _power_of_two(n) for n in (per_wave, min(per_block, per_wave)))
        return per_block, per_wave if per_wave < units else units * per_block


def _held_floats(source: Instruction, times: int) -> int:
    """A formula that outgrows its gradient, or has too many steps, is computed. It then starts to grow again."""
    terms, size = times * term_floats(source), source.outputs[0].type.size
    return min(terms, size) + size * (terms > size or times * _STEPS_PER_TERM > MOST_STEPS)


def _weights(instructions: Iterable[Instruction], found: set[Slot]) -> set[Slot]:
    """Add what is made from the slots in `found` alone, such as their casts, in nested regions too."""
    for instruction in instructions:
        op, inputs = instruction.op, instruction.inputs
        if not instruction.regions and not op.effect and inputs and found.issuperset(inputs):
            found.update(instruction.outputs)
        for region in instruction.regions:
            arguments = inputs if isinstance(op, Repeat) else inputs[1:]
            found.update(inner for inner, outer in zip(region.parameters, arguments) if outer in found)
            _weights(region.instructions, found)
    return found


def _repeated(instructions: Iterable[Instruction], times: int) -> Iterator[tuple[Instruction, int]]:
    """Yield each instruction, nested ones too, with how often it can run."""
    for instruction in instructions:
        yield instruction, times
        count = instruction.op.count if isinstance(instruction.op, Repeat) else 1
        for region in instruction.regions:
            yield from _repeated(region.instructions, times * count)


def _power_of_two(limit: int) -> int:
    """The largest one up to `limit`, and at least 1."""
    return 1 << max(1, limit).bit_length() - 1
