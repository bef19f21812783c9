"""Removing copies and repeated work.

Transposes are pushed towards the results, where they cancel (between channels-last convolutions) or become a flag of
a matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ipusim.op import Op
from ipusim.ops.arithmetic import ConstantPower, ScalarPow, Square
from ipusim.ops.collective import AllReduce
from ipusim.ops.convolution import ConvFilterGrad, Patches
from ipusim.ops.creation import Full
from ipusim.ops.elementwise import Add, Cast, Elementwise, Mul, Pow
from ipusim.ops.gather import Scatter, ScatterSum
from ipusim.ops.matmul import MatMul
from ipusim.ops.reduction import Reduce, ReduceSumSquare
from ipusim.ops.shape import BroadcastTo, ReduceSum, Reshape, Transpose
from ipusim.ops.slicing import Concat, Padded, Slice, UpdateSlice, whole_spans
from ipusim.passes.rewriting import use_counts
from ipusim.program import Instruction, Region, Slot
from ipusim.site import Site
from ipusim.types import FLOAT32, Shape, TensorType, broadcast_shape


def simplify(region: Region) -> Region:
    """Merge equal instructions that have no effect, and join transposes or reshapes that follow each other."""
    rewriter = _Rewriter()
    uses = use_counts(region)
    uses.subtract(
        x for instruction in region.instructions if instruction.op.effect == "probe" for x in instruction.inputs
    )
    renamed = {x: x for x in region.parameters}
    for instruction in region.instructions:
        rewriter.site = instruction.site
        inputs = [renamed[x] for x in instruction.inputs]
        outputs = rewriter.rewrite(instruction, inputs, all(uses[x] == 1 for x in instruction.inputs))
        for old, new in zip(instruction.outputs, outputs, strict=True):
            new.name = new.name or old.name
            renamed[old] = new
    return Region(region.parameters, tuple(rewriter.instructions), tuple(renamed[x] for x in region.results))


class _Rewriter:
    def __init__(self) -> None:
        self.site = Site()
        self.instructions: list[Instruction] = []
        self.producers: dict[Slot, Instruction] = {}
        self.known: dict[Any, tuple[Slot, ...]] = {}

    def rewrite(self, instruction: Instruction, inputs: list[Slot], is_sole_reader: bool) -> Sequence[Slot]:
        types = [y.type for y in instruction.outputs]
        match op := instruction.op:
            case Reshape():
                return [self.reshape(inputs[0], op.shape)]
            case Transpose():
                producer = self.producers.get(inputs[0])
                if is_sole_reader and producer and isinstance(producer.op, MatMul) and _swaps_last_two(op.permutation):
                    swapped = MatMul(not producer.op.transpose_b, not producer.op.transpose_a)
                    return self.add(swapped, producer.inputs[::-1], types)
                return [self.transpose(inputs[0], op.permutation)]
            case MatMul():
                return [self.matmul(op, *inputs, type=types[0])]
            case ConvFilterGrad(groups=1) if thin := self.thin_filter_gradient(op, inputs[0], inputs[1], types[0]):
                return [thin]
            case ConstantPower(exponent=2):
                return self.elementwise(Square(), inputs, types[0])
            case Pow() if types[0].shape == () and types[0].dtype == FLOAT32:  # Adam has two for each weight.
                return self.add(ScalarPow(), inputs, types)
            case Cast() if inputs[0].dtype == op.dtype == types[0].dtype:
                return inputs
            case Add() if halves := self.halves(*inputs):
                return [self.concat(*halves, types[0])]
            case Elementwise() if not op.effect:
                return self.elementwise(op, inputs, types[0])
            case Slice():
                source, permutation = self.untransposed(inputs[0])
                inverse = _inverse(permutation)
                (part,) = self.add(Slice(_moved(op.spans, inverse)), [source], [_permuted(types[0], inverse)])
                return [self.transpose(part, permutation) if source is not inputs[0] else part]
            case UpdateSlice() if (filling := self.filling(inputs[0])) is not None:
                source, permutation = self.untransposed(inputs[1])
                inverse = _inverse(permutation)
                padded = Padded(_moved(op.spans, inverse), _moved(types[0].shape, inverse), filling)
                (whole,) = self.add(padded, [source], [_permuted(types[0], inverse)])
                return [self.transpose(whole, permutation) if source is not inputs[1] else whole]
            case Concat():
                return [self.concat(op.axis, inputs, types[0])]
            case Scatter(reduction="add") if str(self.filling(inputs[0])) in ("0", "0.0"):
                return self.add(ScatterSum(shape=types[0].shape, **op.addressing), inputs[1:], types)
            case AllReduce():  # One transpose of the sum, rather than one on each replica.
                source, permutation = self.untransposed(inputs[0])
                return [self.transpose(self.add(op, [source], [source.type])[0], permutation)]
            case ReduceSum() if (squared := self.squared(inputs[0])) and is_sole_reader:
                return self.add(ReduceSumSquare(op.axes), [squared], types)
            case ReduceSum() | Reduce():
                source, permutation = self.untransposed(inputs[0])
                kept = [axis for position, axis in enumerate(permutation) if position not in op.axes]
                if kept == sorted(kept):
                    return self.add(replace(op, axes=tuple(sorted(permutation[i] for i in op.axes))), [source], types)
        return self.add(op, inputs, types)

    def add(self, op: Op, inputs: Sequence[Slot], types: Sequence[TensorType]) -> tuple[Slot, ...]:
        instruction = Instruction(op, tuple(inputs), tuple(map(Slot, types)), self.site)
        if not (op.effect or instruction.regions):
            key = (
                type(op),
                repr(op) if vars(op) else "",
                instruction.inputs,
                tuple(types),
            )  # The text tells 0.0 from -0.0.
            if key in self.known:
                return self.known[key]
            self.known[key] = instruction.outputs
        self.instructions.append(instruction)
        self.producers.update(dict.fromkeys(instruction.outputs, instruction))
        return instruction.outputs

    def reshape(self, x: Slot, shape: Shape) -> Slot:
        if (producer := self.producers.get(x)) and isinstance(producer.op, Reshape):
            x = producer.inputs[0]
        return x if x.shape == shape else self.add(Reshape(shape), [x], [x.type.with_shape(shape)])[0]

    def transpose(self, x: Slot, permutation: Shape) -> Slot:
        x, first = self.untransposed(x)
        permutation = tuple(first[axis] for axis in permutation)
        type, moving = _permuted(x.type, permutation), [axis for axis in permutation if x.shape[axis] != 1]
        if moving == sorted(moving):
            return self.reshape(x, type.shape)
        return self.add(Transpose(permutation), [x], [type])[0]

    def elementwise(self, op: Elementwise, inputs: list[Slot], type: TensorType) -> Sequence[Slot]:
        compact = [p.inputs[0] if (p := self.producers.get(x)) and isinstance(p.op, BroadcastTo) else x for x in inputs]
        if broadcast_shape(*(x.shape for x in compact)) == type.shape:
            inputs = compact
        if not (permutation := self.common_permutation(inputs, type)):
            return self.add(op, inputs, [type])
        inverse = _inverse(permutation)
        moved = [self.transpose(self.reshape(x, (1,) * (type.rank - x.rank) + x.shape), inverse) for x in inputs]
        return [self.transpose(self.add(op, moved, [_permuted(type, inverse)])[0], permutation)]

    def matmul(self, op: MatMul, *operands: Slot, type: TensorType) -> Slot:
        inputs, flags = list(operands), [op.transpose_a, op.transpose_b]
        for index, operand in enumerate(operands):
            source, permutation = self.untransposed(operand)
            if _swaps_last_two(permutation):
                inputs[index], flags[index] = source, not flags[index]
        return self.add(MatMul(*flags), inputs, [type])[0]

    def thin_filter_gradient(self, op: ConvFilterGrad, x: Slot, dy: Slot, type: TensorType) -> Slot | None:
        """With far fewer pixels than weights, return the gradient as a plain product, which the engine can defer."""
        unfold, product = Patches(op.geometry), MatMul(transpose_a=True)
        patches, lines = unfold.infer(x.type), dy.type.with_shape((math.prod(dy.shape[:-1]), dy.shape[-1]))
        if not (x.type.size and product.is_thin(patches, lines)):
            return None
        factors = [*self.add(unfold, [x], [patches]), self.reshape(dy, lines.shape)]
        (matrix,) = self.add(product, factors, [type.with_shape((patches.shape[1], lines.shape[1]))])
        return self.reshape(matrix, type.shape)

    def concat(self, axis: int, inputs: list[Slot], type: TensorType) -> Slot:
        sources, permutations = zip(*map(self.untransposed, inputs))
        if len(set(permutations)) > 1 or sources[0] is inputs[0]:
            return self.add(Concat(axis), inputs, [type])[0]
        (whole,) = self.add(Concat(permutations[0][axis]), sources, [_permuted(type, _inverse(permutations[0]))])
        return self.transpose(whole, permutations[0])

    def filling(self, x: Slot) -> float | None:
        """Return the number that fills `x`, if it is known."""
        return producer.op.value if (producer := self.producers.get(x)) and isinstance(producer.op, Full) else None

    def halves(self, *terms: Slot) -> tuple[int, list[Slot]] | None:
        """If both terms are zeros but for a part each, and the parts make a whole, return the axis and the parts.

        The gradients of two slices are such.
        """
        parts = []
        for source, permutation in map(self.untransposed, terms):
            maker = self.producers.get(source)
            if not (maker and isinstance(maker.op, Padded) and maker.op.value == 0):
                return None
            parts.append((_moved(maker.op.spans, permutation), maker.inputs[0], permutation))
        (first, *_), (second, *_) = parts = sorted(parts, key=lambda part: part[0])
        whole = whole_spans(terms[0].shape)
        for axis, (_, middle, _) in enumerate(first if terms[0].shape == terms[1].shape else ()):
            cuts = [(*whole[:axis], span, *whole[axis + 1 :]) for span in ((0, middle, 1), (middle, whole[axis][1], 1))]
            if [first, second] == cuts:
                return axis, [self.transpose(x, permutation) for _, x, permutation in parts]
        return None

    def squared(self, x: Slot) -> Slot | None:
        """Return the float32 slot whose square `x` is, if there is one."""
        producer = self.producers.get(x)
        if producer and type(producer.op) in (Mul, Square) and len(set(producer.inputs)) == 1 and x.dtype == FLOAT32:
            return producer.inputs[0]
        return None

    def untransposed(self, x: Slot) -> tuple[Slot, Shape]:
        """Return a slot and the permutation that makes `x` of it."""
        if (producer := self.producers.get(x)) and isinstance(producer.op, Transpose):
            return producer.inputs[0], producer.op.permutation
        return x, tuple(range(x.rank))

    def common_permutation(self, inputs: list[Slot], result: TensorType) -> Shape | None:
        """The permutation behind every input that is as large as the result, if there is one."""
        full = [(x, *self.untransposed(x)) for x in inputs if x.type.size == result.size]
        if not full or any(source is x or x.rank != result.rank for x, source, _ in full):
            return None
        permutations = {permutation for _, _, permutation in full}
        return permutations.pop() if len(permutations) == 1 else None


def _inverse(permutation: Shape) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _moved(per_axis: tuple[Any, ...], permutation: Shape) -> tuple[Any, ...]:
    return tuple(per_axis[axis] for axis in permutation)


def _permuted(type: TensorType, permutation: Shape) -> TensorType:
    shape = _moved(type.shape, permutation)
    return type if shape == type.shape else type.with_shape(shape)


def _swaps_last_two(permutation: Shape) -> bool:
    rank = len(permutation)
    return permutation == (*range(rank - 2), rank - 1, rank - 2)
