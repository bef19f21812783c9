"""Weights packed into 4 bits, and the choice of a float8 scale."""

from __future__ import annotations

import numpy as np

from ipusim.ops.shape import reduce_sum
from ipusim.types import FLOAT32, INT32, TensorType, check, check_float, check_same_dtype
from ipusim.value import Value
from poprep.addons.float8_scale import best_scale
from poprep.addons.ops.base import AddonsComposite, AddonsOp

_SHIFTS = np.array([12, 8, 4, 0], np.uint16)


class UnpackNibbles(AddonsOp):
    """Each uint16 of the last axis becomes four numbers from 0 to 15, the most significant first."""

    dtype: np.dtype
    differentiable = False

    def infer(self, packed: TensorType) -> list[TensorType]:
        check(packed.dtype == np.uint16, f"Packed weights must be uint16, but they are {packed.dtype.name}.")
        return [TensorType((*packed.shape[:-1], 4 * packed.shape[-1]), self.dtype)]

    def forward(self, packed: np.ndarray) -> np.ndarray:
        return (packed[..., None] >> _SHIFTS & 15).reshape(*packed.shape[:-1], 4 * packed.shape[-1])


class GroupQuantizeDecompress(AddonsComposite):
    """`code * scale + bias`, with a scale and a bias for each group of codes. A row's groups are laid end to end."""

    def expand(self, packed: Value, scale: Value, bias: Value) -> Value:
        check_float(scale.type)
        check_same_dtype(scale.type, bias.type)
        check(
            packed.rank == 3 and scale.shape == bias.shape == (*packed.shape[:2], 1),
            "Expected packed weights of shape [rows, groups, words], and a scale and bias of shape [rows, groups, 1].",
        )
        rows, groups, words = packed.shape
        return (self._codes(packed, scale.dtype) * scale + bias).reshape((rows, groups * words * 4))

    def grad(self, dy: Value, packed: Value, scale: Value, bias: Value, y: Value) -> tuple[Value | None, ...]:
        codes = self._codes(packed, scale.dtype)
        dy = dy.reshape(codes.shape)
        return None, reduce_sum(dy * codes, (2,), keepdims=True), reduce_sum(dy, (2,), keepdims=True)

    def _codes(self, packed: Value, dtype: np.dtype) -> Value:
        return UnpackNibbles(dtype)(packed)


class UnpackInterleaved(UnpackNibbles):
    """Every four int16 become 16 numbers: first each one's lowest four bits, then each one's next four, and so on."""

    def infer(self, packed: TensorType) -> list[TensorType]:
        check(packed.dtype == np.int16 and packed.size % 4 == 0, f"Expected int16 in blocks of four, but got {packed}.")
        return super().infer(packed.with_dtype(np.dtype(np.uint16)))

    def forward(self, packed: np.ndarray) -> np.ndarray:
        codes = packed.reshape(-1, 1, 4) >> _SHIFTS[::-1, None] & 15
        return codes.reshape(*packed.shape[:-1], 4 * packed.shape[-1])


class InterleavedDecompress(GroupQuantizeDecompress):
    """The same for optimum-graphcore, which packs the codes in another order."""

    def _codes(self, packed: Value, dtype: np.dtype) -> Value:
        return UnpackInterleaved(dtype)(packed)


class Fp8Scale(AddonsOp):
    """The log2 scale with which float8 holds the input best. `best_scale` explains the attributes."""

    lowest: int
    span: int
    relative_error: float
    differentiable = False

    def infer(self, x: TensorType) -> list[TensorType]:
        check_float(x)
        return [TensorType((), INT32)]

    def forward(self, x: np.ndarray) -> int:
        return best_scale(x, self.lowest, self.span, self.relative_error, FLOAT32)
