"""Finding the values that can stay formulas of terms (see `kernels.terms`) until their sum over replicas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ipusim.op import Op
from ipusim.ops.collective import AllReduce, ReduceScatter
from ipusim.ops.gather import Scatter, ScatterSum
from ipusim.ops.grouped_products import GroupedOuterProduct
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Reshape, Transpose
from ipusim.ops.transfer import IpuCopy
from ipusim.passes.chains import CompiledChain
from ipusim.program import Branch, Instruction, Region, Repeat, Slot
from ipusim.types import FLOAT32, carrier
from poprep_collectives import Operator

_FEWEST_SCATTERED = 1 << 15
_SPARSENESS = 3


def deferred_slots(regions: Iterable[Region], formulas: type[Op] = CompiledChain) -> set[Slot]:
    """Return the slots on a path from a thin product or a sparse scatter to a sum, that nothing else reads whole.

    `formulas` is the kind of arithmetic that such a path may hold.
    """
    instructions = [instruction for region in regions for instruction in region.walk()]
    if not (sources := [x.outputs[0] for x in instructions if term_floats(x)]):
        return set()
    later: dict[Slot, list[Slot]] = defaultdict(list)
    earlier: dict[Slot, list[Slot]] = defaultdict(list)
    sums, read_whole = [], set()
    for instruction in instructions:
        if _is_sum(instruction):
            sums.append(instruction.inputs[0])
            continue
        flows = list(_flows(instruction, formulas))
        read_whole.update({*instruction.inputs} - {x for x, _ in flows})
        for x, y in flows:
            later[x].append(y)
            earlier[y].append(x)
    return _reached(sources, later, read_whole) & _reached(sums, earlier, read_whole)


def term_floats(instruction: Instruction) -> int:
    """Return the size of the term that can stand for the instruction's result, or 0 if none can."""
    op, inputs = instruction.op, instruction.inputs
    if (
        not isinstance(op, MatMul | GroupedOuterProduct | ScatterSum | Scatter)
        or carrier(instruction.outputs[0].dtype) != FLOAT32
    ):
        return 0
    if isinstance(op, MatMul | GroupedOuterProduct):
        return sum(x.type.size for x in inputs) * op.is_thin(*(x.type for x in inputs))
    size, updates = instruction.outputs[0].type.size, inputs[-1].type.size
    adds = isinstance(op, ScatterSum) or op.reduction == "add"
    return updates * (adds and size >= max(_FEWEST_SCATTERED, _SPARSENESS * updates))


def _is_sum(instruction: Instruction) -> bool:
    op = instruction.op
    return isinstance(op, AllReduce | ReduceScatter) and op.operator in (Operator.ADD, Operator.MEAN)


def _flows(instruction: Instruction, formulas: type[Op]) -> Iterator[tuple[Slot, Slot]]:
    """Yield each pair of slots between which the instruction can pass a formula on."""
    op, inputs, outputs = instruction.op, instruction.inputs, instruction.outputs
    if isinstance(op, Repeat):
        yield from zip(inputs, op.body.parameters)
        yield from zip(op.body.results, op.body.parameters)
        yield from zip(op.body.results, outputs)
    elif isinstance(op, Branch):
        for side in (op.then, op.otherwise):
            yield from zip(inputs[1:], side.parameters)
            yield from zip(side.results, outputs)
    elif isinstance(op, formulas | Reshape | IpuCopy) or (isinstance(op, Transpose) and inputs[0].rank == 2):
        yield from ((x, outputs[0]) for x in inputs if x.type.size == outputs[0].type.size)
    elif isinstance(op, Scatter) and term_floats(instruction):
        yield inputs[0], outputs[0]


def _reached(starts: list[Slot], neighbours: dict[Slot, list[Slot]], closed: set[Slot]) -> set[Slot]:
    found: set[Slot] = set()
    while starts:
        if (slot := starts.pop()) not in found and slot not in closed:
            found.add(slot)
            starts += neighbours[slot]
    return found
