"""Weight gradients that are summed over replicas tile by tile, and never exist whole for any one replica.

With a small micro-batch a weight's gradient is an outer product, far larger than its two factors. Keeping the factors
of all replicas lets each tile be multiplied and folded while it is in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collectives import Operator
from collectives.reduction import Reduction, subtrees_of
from collectives.tree import PartialTree
from ipusim.formats import Overflow, carrier, round_to
from ipusim.ops.collective import AllReduce, Collective, ReduceScatter
from ipusim.ops.matmul import THIN, MatMul, Tile, tile_operands, tiles_for
from ipusim.ops.shape import Reshape
from ipusim.ops.slicing import Concat
from ipusim.passes.prune import prune
from ipusim.passes.rewriting import use_counts
from ipusim.pool import map_shares
from ipusim.program import Instruction, Region, Slot
from ipusim.types import TensorType

_SMALLEST_GROUP = 4
_FACTOR_BYTES = 1 << 28
_LEVELS_AT_ONCE = 2  # The tiles of 2**2 replicas fit in the second-level cache together.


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
        dtype = carrier(self.product_type.dtype)
        reduction = Reduction(self.grouping, self.collective.operator, dtype)
        for group, node, positions in subtrees_of(self.grouping, replicas):
            factors = a[positions].reshape(-1, *first.shape), b[positions].reshape(-1, *second.shape)
            total = self._sum_of_products(*self.product.oriented(*factors), overflow)
            reduction.tree(group).add(node, total.reshape(-1), scratch=True)
        return reduction

    def _sum_of_products(self, a: np.ndarray, b: np.ndarray, overflow: Overflow) -> np.ndarray:
        """Sum a power of two of products, in the order of the tree."""
        total = np.empty(self.product_type.shape, a.dtype)
        levels = min(_LEVELS_AT_ONCE, len(a).bit_length() - 1)

        def fold(tiles: Sequence[Tile]) -> None:
            for rows, columns in tiles:
                left, right = tile_operands(a, b, rows, columns)
                tree = PartialTree(len(a), np.add)
                for index in range(len(a) >> levels):
                    members = slice(index << levels, (index + 1) << levels)
                    sums = round_to(np.matmul(left[members], right[members]), self.product_type.dtype, overflow)
                    for _ in range(levels):
                        sums = sums[0::2] + sums[1::2]
                    tree.add((levels, index), sums[0], scratch=True)
                total[rows, columns] = tree.root()

        map_shares(fold, tiles_for(*a.shape[1:], b.shape[2]))
        return total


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
    is_thin = result.rank == 2 and a.shape[0 if op.transpose_a else 1] <= THIN and 4 * joined.type.size <= result.size
    if not is_thin or collective.grouping.replicas * joined.type.nbytes > max(_FACTOR_BYTES, 4 * result.nbytes):
        return None
    flat = [Slot(x.with_shape([x.size])) for x in (a, b)]
    return [
        *(Instruction(Reshape(y.shape), (x,), (y,), product.site) for x, y in zip(product.inputs, flat)),
        Instruction(Concat(0), tuple(flat), (joined,), product.site),
        replace(reduction, op=ReducedProduct(collective.grouping, collective, op, (a, b), result), inputs=(joined,)),
    ]
