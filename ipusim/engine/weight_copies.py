"""Making the large copies of weights, such as gathered shards and casts, only in the stages that read them.

Their inputs are ready when a step starts, so the earliest stage would make all of them at once: a rank would hold the
whole model, however finely it was sharded. A copy that is read again much later is made again, with the same bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from ipusim.ops.collective import AllGather
from ipusim.ops.elementwise import Cast
from ipusim.ops.shape import Reshape, Transpose
from ipusim.ops.slicing import Slice
from ipusim.ops.transfer import RemoteLoad
from ipusim.passes.chains import Chain
from ipusim.program import Instruction, Region, Slot
from ipusim.types import carrier

_SMALLEST_BYTES = 1 << 18  # Smaller gathers gain more from sharing one exchange.
_STAGE_BYTES = 1 << 24  # A replica gathers about this much for one stage, if stages may be added.
_STAGES_KEPT = 2  # After a reader, in case another follows.
_WORTH_MOVING = 1 << 25  # With fewer bytes of copies on a rank, making any twice would only cost time.
_WORTH_MORE_STAGES = 1 << 27  # The fewest gathered bytes for which stages are added.
_ACTIVATIONS_PER_RESULT = 8  # About how many tensors of its size a layer keeps for each product with a weight.


class WeightCopies:
    """Holds back a region's copies until their readers have a stage. `place` adds an instruction to a stage."""

    def __init__(
        self,
        region: Region,
        replicas: int,
        fixed: Collection[Slot],
        is_barrier: Callable[[Instruction], bool],
        place: Callable[[Instruction, int], None],
    ) -> None:
        """`replicas` is the number on one rank. The `fixed` values are left where they are."""
        self._is_barrier, self._place = is_barrier, place
        self._makers = _copies(region, fixed)
        if sum(_rank_bytes(maker, replicas) for maker in self._makers.values()) <= _WORTH_MOVING:
            self._makers.clear()
        self._latest: dict[Slot, tuple[Slot, range]] = {}
        """The newest instance of each copy, and the stages that may read it: from its first reader to past its last."""
        self._gathered: Counter[int] = Counter()
        # More stages keep all replicas' activations at once, where blocks would keep a few replicas'.
        readers = [
            i for i in region.instructions if not self.holds_back(i) and not self._makers.keys().isdisjoint(i.inputs)
        ]
        activations = replicas * _ACTIVATIONS_PER_RESULT * sum(_bytes(y) for i in readers for y in i.outputs)
        self._adds_stages = sum(map(self._exchanged_bytes, self._makers.values())) > max(
            activations, _WORTH_MORE_STAGES
        )

    def holds_back(self, instruction: Instruction) -> bool:
        return any(y in self._makers for y in instruction.outputs)

    def stage_for(self, reader: Instruction, earliest: int) -> int:
        """Return the first stage that has room for the shards which must be gathered for `reader`."""
        level = earliest
        while self._adds_stages and self._gathered[level] >= _STAGE_BYTES and self._lacks_inputs(reader, level):
            level += 1
        return level

    def supply(self, reader: Instruction, level: int) -> Instruction:
        """Place the copies that `reader` needs in stage `level`, and return an instruction that reads those."""
        if self._makers.keys().isdisjoint(reader.inputs):
            return reader
        return replace(reader, inputs=tuple(self._instance(x, level) for x in reader.inputs))

    def _instance(self, x: Slot, level: int) -> Slot:
        if x not in self._makers:
            return x
        if not self._is_at_hand(x, level):
            maker, copy = self._makers[x], Slot(x.type, x.name)
            made_in = level - self._is_barrier(maker)
            self._place(replace(self.supply(maker, made_in), outputs=(copy,)), made_in)
            self._latest[x] = copy, range(level, level)
            self._gathered[level] += self._exchanged_bytes(maker)
        copy, stages = self._latest[x]
        self._latest[x] = copy, range(stages.start, max(stages.stop, level + 1 + _STAGES_KEPT))
        return copy

    def _is_at_hand(self, x: Slot, level: int) -> bool:
        return x in self._latest and level in self._latest[x][1]

    def _lacks_inputs(self, reader: Instruction, level: int) -> bool:
        return any(x in self._makers and not self._is_at_hand(x, level) for x in reader.inputs)

    def _exchanged_bytes(self, maker: Instruction) -> int:
        return _bytes(maker.outputs[0]) if self._is_barrier(maker) else 0


def _copies(region: Region, fixed: Collection[Slot]) -> dict[Slot, Instruction]:
    """Find the large results that cheap ops make from one value which is smaller, or is held in any case."""
    held, results = set(region.parameters), set(region.results)
    makers: dict[Slot, Instruction] = {}
    for instruction in region.instructions:
        op = instruction.op
        if isinstance(op, RemoteLoad):
            held.update(instruction.outputs)
        elif isinstance(op, AllGather | Cast | Chain | Reshape | Slice | Transpose) and len(instruction.inputs) == 1:
            (x,), (y,) = instruction.inputs, instruction.outputs
            # A late slice of state would make a write to another part of it copy the whole.
            is_copy = isinstance(op, AllGather) or x in makers or (x in held and not isinstance(op, Slice))
            if is_copy and _bytes(y) >= _SMALLEST_BYTES and y not in results and y not in fixed:
                makers[y] = instruction
    return makers


def _rank_bytes(maker: Instruction, replicas: int) -> int:
    """A gather has a result for each of the rank's groups. Other copies may be equal on all replicas."""
    op = maker.op
    count = min(replicas, op.grouping.count) if isinstance(op, AllGather) else not isinstance(op, Reshape)
    return count * _bytes(maker.outputs[0])


def _bytes(x: Slot) -> int:
    return x.type.size * carrier(x.dtype).itemsize
