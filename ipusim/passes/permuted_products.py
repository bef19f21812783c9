"""Products that read and write through the transposes around them, such as those that split attention into heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ipusim import kernels
from ipusim.op import Op
from ipusim.ops.matmul import MatMul
from ipusim.ops.shape import Transpose
from ipusim.passes.prune import prune
from ipusim.passes.rewriting import use_counts
from ipusim.program import Instruction, Region, Slot
from ipusim.types import FLOAT32, Shape, TensorType


class PermutedProduct(Op):
    """The result, of `shape`, transposed by the last order, is the product of the inputs transposed by the first two.

    The orders count the row axis.
    """

    orders: tuple[Shape, Shape, Shape]
    shape: Shape

    def run(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = np.empty((max(len(a), len(b)), *self.shape), FLOAT32)
        a, b, out = map(np.ndarray.transpose, (a, b, result), self.orders)
        if self.orders[2][-1] != len(self.shape):  # The transposed product has the same terms, so the same bits.
            a, b, out = b.mT, a.mT, out.mT
        kernels.multiply(a, b[..., None, :, :], out)
        return result

    def is_compiled(self, *inputs: TensorType) -> bool:
        return True

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[self.orders[0][-1] - 1]


def fuse_permuted_products(region: Region) -> Region:
    """Merge into each compiled product the transposes of its inputs, and a transpose that is its only reader."""
    uses = use_counts(region)
    transposes = {i: i.op.permutation for i in region.instructions if isinstance(i.op, Transpose)}
    # Without copying, the kernel can only reach an array whose contiguous axis is one of the matrices' two.
    makers = {i.outputs[0]: i for i, order in transposes.items() if len(order) - 1 in order[-2:]}
    readers = {i.inputs[0]: i for i, order in transposes.items() if order[-1] >= len(order) - 2}
    instructions, absorbed = [], set()
    for instruction in region.instructions:
        if instruction in absorbed:
            continue
        if isinstance(op := instruction.op, MatMul) and _takes_views(op, *instruction.inputs):
            before = [None if makers.get(x) in absorbed else makers.get(x) for x in instruction.inputs]
            after = readers.get(y) if uses[y := instruction.outputs[0]] == 1 else None
            if after or any(before):
                instruction = _fused(instruction, op, before, after)
                absorbed.update([after] if after else [])
        instructions.append(instruction)
    return prune(replace(region, instructions=tuple(instructions))) if transposes else region


def _takes_views(op: MatMul, a: Slot, b: Slot) -> bool:
    return a.rank == b.rank and op.is_compiled(a.type, b.type)


def _fused(
    product: Instruction, op: MatMul, before: list[Instruction | None], after: Instruction | None
) -> Instruction:
    def order(transpose: Instruction | None, swapped: bool = False) -> Shape:
        known = transpose and transpose.op
        axes = known.permutation if isinstance(known, Transpose) else range(product.outputs[0].rank)
        *leading, rows, columns = 0, *(axis + 1 for axis in axes)
        return (*leading, columns, rows) if swapped else (*leading, rows, columns)

    orders = (
        order(before[0], op.transpose_a),
        order(before[1], op.transpose_b),
        tuple(np.argsort(order(after)).tolist()),
    )
    inputs = tuple(maker.inputs[0] if maker else x for maker, x in zip(before, product.inputs))
    outputs = (after or product).outputs
    return Instruction(PermutedProduct(orders, outputs[0].shape), inputs, outputs, product.site)
