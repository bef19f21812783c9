"""Weight gradients that are summed over replicas tile by tile, and never exist whole for any one replica.

With a small micro-batch a weight's gradient is an outer product, far larger than its two factors. Keeping the factors
of all replicas lets each tile be multiplied and folded in registers.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipusim import kernels
from ipusim.formats import Overflow
from ipusim.ops.collective import AllReduce, Collective, ReduceScatter
from ipusim.ops.matmul import MatMul, is_outer_product
from ipusim.ops.shape import Reshape
from ipusim.ops.slicing import Concat
from ipusim.passes.prune import prune
from ipusim.passes.rewriting import use_counts
from ipusim.program import Instruction, Region, Slot
from ipusim.types import FLOAT16, FLOAT32, TensorType
from poprep_collectives import Operator
from poprep_collectives.reduction import Reduction, subtrees_of

_SMALLEST_GROUP = 4
_FACTOR_BYTES = 1 << 28


class ReducedProduct(Collective):
    """`collective` of `product` of two factors, which arrive flattened and joined in one input."""

    collective: AllReduce | ReduceScatter
    product: MatMul
    factors: tuple[TensorType, TensorType]
    product_type: TensorType

    def fold(self, joined: np.ndarray, replicas: np.ndarray, overflow: Overflow) -> Reduction:
        """Return what folding each replica's product would have given, bit for bit."""
        first, second = self.factors
        a, b = np.split(joined, [first.size], axis=1)
        a, b = self.product.oriented(a.reshape(-1, *first.shape), b.reshape(-1, *second.shape))
        half = overflow if self.product_type.dtype == FLOAT16 else None
        reduction = Reduction(self.grouping, self.collective.operator, FLOAT32)
        for group, node, positions in subtrees_of(self.grouping, replicas):
            are_adjacent = positions[-1] - positions[0] == len(positions) - 1  # Then a view spares a copy.
            rows = slice(positions[0], positions[-1] + 1) if are_adjacent else positions
            total = kernels.sum_of_outer_products(a[rows], b[rows], half)
            reduction.tree(group).add(node, total.reshape(-1), scratch=True)
        return reduction


def fuse_reduced_products(region: Region) -> Region:
    """Afterwards no sum over replicas is the only reader of a thin outer product."""
    uses = use_counts(region)
    producers = {y: instruction for instruction in region.instructions for y in instruction.outputs}

    def product_behind(x: Slot) -> Instruction | None:
        producer = producers.get(x) if uses[x] == 1 else None
        return product_behind(producer.inputs[0]) if producer and isinstance(producer.op, Reshape) else producer

    instructions: list[Instruction] = []
    for instruction in region.instructions:
        op = instruction.op
        is_sum = isinstance(op, AllReduce | ReduceScatter) and op.operator in (Operator.ADD, Operator.MEAN)
        product = product_behind(instruction.inputs[0]) if is_sum else None
        instructions += (product and _fused(instruction, product)) or [instruction]
    return prune(replace(region, instructions=tuple(instructions)))


def _fused(reduction: Instruction, product: Instruction) -> list[Instruction] | None:
    collective, op = reduction.op, product.op
    assert isinstance(collective, AllReduce | ReduceScatter)
    if not isinstance(op, MatMul) or collective.grouping.size < _SMALLEST_GROUP:
        return None
    (a, b), result = (x.type for x in product.inputs), product.outputs[0].type
    joined = Slot(a.with_shape([a.size + b.size]))
    if result.rank != 2 or result.dtype not in (FLOAT16, FLOAT32):
        return None
    factors_fit = collective.grouping.replicas * joined.type.nbytes <= max(_FACTOR_BYTES, 4 * result.nbytes)
    if not (factors_fit and is_outer_product(result.shape[0], a.size // max(1, result.shape[0]), result.shape[1])):
        return None
    flat = [Slot(x.with_shape([x.size])) for x in (a, b)]
    return [
        *(Instruction(Reshape(y.shape), (x,), (y,), product.site) for x, y in zip(product.inputs, flat)),
        Instruction(Concat(0), tuple(flat), (joined,), product.site),
        replace(reduction, op=ReducedProduct(collective.grouping, collective, op, (a, b), result), inputs=(joined,)),
    ]
