"""Attention in memory that grows linearly with its length.

Its scores are a large matrix that a thin product makes, and that other products reduce again. So the ops in between run
on one strip of one head's scores at a time, and the backward pass makes each strip again rather than keep it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ipusim.formats import Overflow, round_to
from ipusim.kernels import DEPTH
from ipusim.op import Op
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Reshape
from ipusim.ops.softmax import AlongAxis, Softmax
from ipusim.passes.fusion import fuse_elementwise
from ipusim.passes.prune import prune
from ipusim.pool import map_shares
from ipusim.program import Instruction, Region, Slot
from ipusim.types import FLOAT32, Shape, TensorType, carrier

_SHORTEST_SIDE = 512
_FEWEST_SCORES = 1 << 20
"""Of one head. Smaller matrices take little memory, and making them twice would only cost time."""


class Port(NamedTuple):
    """The part of an input or a result that one strip reads or writes."""

    number: int
    axis: int | None
    """-2 or -1 if the strips divide that axis. Otherwise each reads the whole matrix, or adds to it."""
    matrices: Shape
    """For each head, which of the tensor's matrices it has."""


class Strips(Op, abstract=True):
    """Runs a body on each strip of each head. No file holds this op."""

    inputs: tuple[Port, ...]
    results: tuple[Port, ...]
    shapes: tuple[Shape, ...]
    strips: tuple[tuple[range, Region], ...]
    overflow: Overflow

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        rows, heads = max(map(len, inputs)), len(self.results[0].matrices)
        results = [np.empty((rows, *shape), FLOAT32) for shape in self.shapes]

        def part(arrays: Sequence[np.ndarray], port: Port, row: int, head: int, lines: range) -> np.ndarray:
            x, span = arrays[port.number], slice(lines.start, lines.stop)
            matrix = x.reshape(len(x), -1, *(1, 1, *x.shape[1:])[-2:])[row % len(x), port.matrices[head], None]
            return matrix[:, span] if port.axis == -2 else matrix[..., span] if port.axis == -1 else matrix

        def work(tasks: Sequence[tuple[int, int]]) -> None:
            for row, head in tasks:
                for lines, body in self.strips:
                    given = [np.ascontiguousarray(part(inputs, port, row, head, lines)) for port in self.inputs]
                    for port, value in zip(self.results, self._evaluate(body, given)):
                        target = part(results, port, row, head, lines)
                        target[...] = target + value if port.axis is None and lines.start else value

        map_shares(work, list(np.ndindex(rows, heads)))
        return results

    def _evaluate(self, body: Region, given: list[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(body.parameters, given))
        for instruction in body.instructions:
            (y,), op = instruction.outputs, instruction.op
            value = np.ascontiguousarray(op.run(*(values[x] for x in instruction.inputs)), carrier(y.dtype))
            values[y] = value if op.exact or value.dtype == y.dtype else round_to(value, y.dtype, self.overflow)
        return [values[x] for x in body.results]


def attend_in_strips(region: Region, overflow: Overflow) -> Region:
    """Replace the products that read each attention's scores by one `Strips` for each pass."""
    if not (found := list(_attentions(region))):
        return region
    makers = {y: instruction for instruction in region.instructions for y in instruction.outputs}
    instructions = list(region.instructions)
    for scores, readers in found:
        for part in dict.fromkeys(x.site.part for x in readers):
            products = [x for x in readers if x.site.part == part]
            instructions = _replaced(instructions, products, _Cutter(scores, makers, products).instruction(overflow))
    return prune(replace(region, instructions=tuple(instructions)))


def score_slots(region: Region) -> set[Slot]:
    """Return the values of a region that will never be whole."""
    return {slot for scores, _ in _attentions(region) for slot in scores}


def _is_wide(x: Slot) -> bool:
    return x.rank >= 2 and min(x.shape[-2:]) >= _SHORTEST_SIDE and math.prod(x.shape[-2:]) >= _FEWEST_SCORES


def _keeps_lines(instruction: Instruction) -> bool:
    """Tell whether each line of the result's matrices depends only on that line of the inputs'."""
    op, outputs = instruction.op, instruction.outputs
    if isinstance(op, Reshape):
        return outputs[0].shape[-2:] == instruction.inputs[0].shape[-2:]
    return not op.effect and (
        isinstance(op, Elementwise) or (isinstance(op, AlongAxis) and op.axis == outputs[0].rank - 1)
    )


def _attentions(region: Region) -> Iterator[tuple[set[Slot], list[Instruction]]]:
    """Yield each connected set of scores that has a softmax and that only products read, with those products."""
    family: dict[Slot, set[Slot]] = {}
    readers: list[tuple[Slot, Instruction]] = []
    has_softmax, needed_whole = set(), set(region.results)
    for instruction in region.instructions:
        op, inputs = instruction.op, instruction.inputs
        read, y = [x for x in inputs if x in family], next(iter(instruction.outputs), None)
        if y is None or not read:
            is_thin = isinstance(op, MatMul) and y and _is_wide(y) and not any(map(_is_wide, inputs))
            family |= {y: {y}} if y and is_thin and carrier(y.dtype) == FLOAT32 else {}
            needed_whole.update(read if op.effect != "probe" else ())
        elif isinstance(op, MatMul) and len(read) == 1 and not _is_wide(y) and _heads(y) == _heads(read[0]):
            readers.append((read[0], instruction))
        elif _keeps_lines(instruction) and all(x.type.size == y.type.size for x in read):
            joined = set().union({y}, *(family[x] for x in read))
            family |= dict.fromkeys(joined, joined)
            has_softmax.update([y] if isinstance(op, Softmax) else [])
        else:
            needed_whole.update(read)
    products = defaultdict(list)
    for x, instruction in readers:
        products[id(family[x])].append((x, instruction))
    for pairs in products.values():
        if (scores := family[pairs[0][0]]) & has_softmax and scores.isdisjoint(needed_whole):
            yield scores, [instruction for _, instruction in pairs]


def _heads(x: Slot) -> int:
    return math.prod(x.shape[:-2])


class _Cutter:
    """Builds the bodies that compute some products' strips, starting from values that are not scores."""

    def __init__(self, scores: set[Slot], makers: dict[Slot, Instruction], products: list[Instruction]) -> None:
        self._scores, self._makers, self._products = scores, makers, products
        self._inputs: dict[Slot, int] = {}

    def instruction(self, overflow: Overflow) -> Instruction:
        length = next(iter(self._scores)).shape[-2]
        spans = [range(first, min(first + DEPTH, length)) for first in range(0, length, DEPTH)]
        bodies = {height: fuse_elementwise(self._body(height), overflow) for height in dict.fromkeys(map(len, spans))}
        outputs = tuple(x.outputs[0] for x in self._products)
        strips = tuple((lines, bodies[len(lines)]) for lines in spans)
        op = Strips(tuple(self._ports), tuple(self._results), tuple(y.shape for y in outputs), strips, overflow)
        return Instruction(op, tuple(self._inputs), outputs, self._products[-1].site)

    def _body(self, height: int) -> Region:
        self._height = height
        self._ports: dict[Port, Slot] = {}
        self._results: list[Port] = []
        self._made: dict[tuple[Slot, Shape], Slot] = {}
        self._instructions: list[Instruction] = []
        results = tuple(map(self._reduced, self._products))
        return Region(tuple(self._ports.values()), tuple(self._instructions), results)

    def _reduced(self, product: Instruction) -> Slot:
        """Strips of a product's inner axis are summed in float32. Those of an outer one are laid side by side."""
        op, (a, b), (y,) = product.op, product.inputs, product.outputs
        assert isinstance(op, MatMul)
        heads = tuple(range(_heads(y)))
        if a in self._scores:
            is_summed, inner = op.transpose_a, -1 if op.transpose_b else -2
            inputs = self._strip(a, heads), self._port(b, inner if is_summed else None, y, heads)
        else:
            is_summed, inner = not op.transpose_b, -2 if op.transpose_a else -1
            inputs = self._port(a, inner if is_summed else None, y, heads), self._strip(b, heads)
        axis = None if is_summed else -2 if a in self._scores else -1
        self._results.append(Port(len(self._results), axis, heads))
        return self._add(product, op, inputs, self._cut(y, axis).with_dtype(FLOAT32))

    def _strip(self, x: Slot, matrices: Shape) -> Slot:
        if (x, matrices) not in self._made:
            maker = self._makers[x]
            op, inputs = maker.op, maker.inputs
            if isinstance(op, Reshape):
                return self._strip(inputs[0], matrices)
            if isinstance(op, MatMul):
                parts = (
                    self._port(inputs[0], -1 if op.transpose_a else -2, x, matrices),
                    self._port(inputs[1], None, x, matrices),
                )
            else:
                parts = tuple(self._operand(y, x, matrices) for y in inputs)  # type: ignore[assignment]
            op = replace(op, axis=1) if isinstance(op, AlongAxis) else op
            self._made[x, matrices] = self._add(maker, op, parts, self._cut(x, -2))
        return self._made[x, matrices]

    def _operand(self, x: Slot, reader: Slot, matrices: Shape) -> Slot:
        """A mask that is computed from vectors is made a strip at a time too."""
        maker = self._makers.get(x)
        is_mask = (
            maker
            and isinstance(maker.op, Elementwise)
            and not maker.op.effect
            and _is_wide(x)
            and not any(map(_is_wide, maker.inputs))
        )
        if x in self._scores or is_mask:
            return self._strip(x, _broadcast(x, reader, matrices))
        return self._port(x, -2 if x.rank >= 2 and x.shape[-2] > 1 else None, reader, matrices)

    def _port(self, x: Slot, axis: int | None, reader: Slot, matrices: Shape) -> Slot:
        port = Port(self._inputs.setdefault(x, len(self._inputs)), axis, _broadcast(x, reader, matrices))
        return self._ports.setdefault(port, Slot(self._cut(x, axis)))

    def _cut(self, x: Slot, axis: int | None) -> TensorType:
        lines, columns = (1, 1, *x.shape)[-2:]
        return x.type.with_shape((self._height if axis == -2 else lines, self._height if axis == -1 else columns))

    def _add(self, original: Instruction, op: Op, inputs: Sequence[Slot], type: TensorType) -> Slot:
        self._instructions.append(Instruction(op, tuple(inputs), (Slot(type),), original.site))
        return self._instructions[-1].outputs[0]


def _broadcast(x: Slot, reader: Slot, matrices: Shape) -> Shape:
    """Return which of an operand's matrices go with these of its reader's."""
    numbers = np.broadcast_to(np.arange(_heads(x)).reshape(x.shape[:-2]), reader.shape[:-2])
    return tuple(numbers.reshape(-1)[list(matrices)].tolist())


def _replaced(instructions: list[Instruction], products: list[Instruction], strips: Instruction) -> list[Instruction]:
    """Put `strips` in the last product's place, and what needs an earlier one after it, if that is possible."""
    first, last = (instructions.index(x) for x in (products[0], products[-1]))
    late = set(strips.outputs)
    before: list[Instruction] = []
    after: list[Instruction] = []
    for instruction in (x for x in instructions[first:last] if x not in products):
        is_late = not late.isdisjoint(instruction.inputs)
        (after if is_late else before).append(instruction)
        late.update(instruction.outputs if is_late else ())
    if not late.isdisjoint(strips.inputs) or any(x.op.effect not in (None, "probe") for y in after for x in y.walk()):
        return instructions
    return [*instructions[:first], *before, strips, *after, *instructions[last + 1 :]]
