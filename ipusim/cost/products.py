"""The shape of a matrix product or a convolution, and the work that it gives each tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ipusim.op import Op
from ipusim.ops.convolution import Conv, ConvFilterGrad, ConvTranspose
from ipusim.ops.matmul import MatMul
from ipusim.types import TensorType

_UNIT_COLUMNS = 16
_UNIT_INNER_BYTES = 32
"""A tile's matrix unit takes 16 columns at a time, and 16 float16 or 8 float32 terms of the inner axis."""
_DENSE_FLOPS = 32
"""An op of another kind with this many FLOPs for each element, such as an LSTM, is taken to consist of products."""


@dataclass(frozen=True)
class Product:
    """`groups` independent products of a matrix of `rows` x `inner` and one of `inner` x `columns`."""

    groups: int
    rows: int
    inner: int
    columns: int
    itemsize: int
    operand_bytes: tuple[int, int, int]
    """Of both factors and the result. A convolution's image is smaller than the matrix of its windows."""

    @property
    def padding(self) -> float:
        """The ratio of the multiplications that the matrix units do to those that the product needs."""
        columns = min(_padding(self.rows, _UNIT_COLUMNS), _padding(self.columns, _UNIT_COLUMNS))
        return columns * _padding(self.inner, max(_UNIT_INNER_BYTES // self.itemsize, 1))

    def exchanged_bytes(self, tiles: int) -> float:
        """Return the bytes that all tiles receive, under the split of the work that moves the fewest.

        A split of rows, inner axis and columns into p, q and r parts, with p q r tiles for each group, sends the left
        factor to r tiles and the right one to p, and gathers q partial results. The sum is least when its three
        terms are equal, except that an operand is never moved less than once.
        """
        sizes, copies, total = sorted(self.operand_bytes), max(tiles / self.groups, 1), 0
        while (each := (copies * math.prod(sizes)) ** (1 / len(sizes))) < sizes[-1] and len(sizes) > 1:
            total += sizes.pop()
        return total + len(sizes) * each


def product_of(op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Product | None:
    """Describe an op that runs on the matrix units, or return None for any other."""
    if len(inputs) < 2 or not outputs or not (flops := op.flops(inputs, outputs)):
        return None
    (a, b, *_), y = inputs, outputs[0]
    if isinstance(op, MatMul):
        groups, inner, columns = math.prod(y.shape[:-2]), a.shape[-2 if op.transpose_a else -1], y.shape[-1]
    elif isinstance(op, Conv | ConvTranspose):
        groups, inner, columns = op.groups, math.prod(b.shape[:-1]), b.shape[-1] // op.groups
    elif isinstance(op, ConvFilterGrad):
        groups, inner, columns = op.groups, math.prod(b.shape[:-1]), y.shape[-1] // op.groups
    elif flops >= _DENSE_FLOPS * max(x.size for x in (*inputs, *outputs)):
        groups, inner, columns = 1, _UNIT_INNER_BYTES, _UNIT_COLUMNS
    else:
        return None
    rows = max(flops // (2 * groups * inner * columns), 1)
    return Product(groups, rows, inner, columns, a.dtype.itemsize, (a.nbytes, b.nbytes, y.nbytes))


def _padding(count: int, unit: int) -> float:
    return math.ceil(count / unit) * unit / count
