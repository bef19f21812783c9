"""Parts of transformer layers and of their optimizers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy  # It loads its subpackages on first use.

from ipusim.ops.collective import AllReduce
from ipusim.ops.elementwise import Sqrt, widened
from ipusim.ops.shape import reduce_sum
from ipusim.types import TensorType, check, check_float, check_same_dtype
from ipusim.value import Value, zeros_like
from poprep.addons.ops.base import AddonsComposite, AddonsOp
from poprep_collectives import Grouping


class LinearLayout(AddonsComposite):
    """A copy. On an IPU it changes the tile layout, which is not simulated."""

    def expand(self, x: Value) -> Value:
        return x

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return dy


class GradReduceSquareAdd(AddonsComposite):
    """`scale * sum(x * x)`, in float32."""

    def expand(self, x: Value, scale: Value) -> Value:
        check_float(x.type)
        check(scale.type.size == 1, f"The loss scaling must be one number, but its shape is {list(scale.shape)}.")
        x = widened(x)
        return reduce_sum(x * x) * scale.reshape(()).astype(x.dtype)

    def grad(self, dy: Value, x: Value, scale: Value, y: Value) -> tuple[Value, Value]:
        dx = widened(x) * (2 * dy * scale.reshape(()).astype(dy.dtype))
        return dx.astype(x.dtype), self(x, dy).astype(scale.dtype).reshape(scale.shape)


class RotaryPosEmbed(AddonsOp):
    """Rotates neighbouring pairs among the first `rotary_dim` features. The tables of angles get no gradient."""

    rotary_dim: int

    def infer(self, x: TensorType, sin: TensorType, cos: TensorType) -> list[TensorType]:
        check(x.rank == 4, f"Expected the axes (batch, sequence, heads, features), but the shape is {list(x.shape)}.")
        check_float(x)
        batch, sequence, _, features = x.shape
        check(
            self.rotary_dim % 2 == 0 and 0 < self.rotary_dim <= features,
            f"rotary_dim must be a multiple of 2, and at most the {features} features, but it is {self.rotary_dim}.",
        )
        wanted = (batch, sequence, self.rotary_dim // 2)
        for table in (sin, cos):
            check(
                table.rank == 3 and all(length in (1, full) for length, full in zip(table.shape, wanted)),
                f"The sine and cosine tables must broadcast to {list(wanted)}, but one has shape {list(table.shape)}.",
            )
        return [x]

    def forward(self, x: np.ndarray, sin: np.ndarray, cos: np.ndarray) -> np.ndarray:
        sin, cos = sin[:, :, None], cos[:, :, None]
        real, imaginary = self._pairs()
        y = x.copy()
        y[real] = x[real] * cos - x[imaginary] * sin
        y[imaginary] = x[imaginary] * cos + x[real] * sin
        return y

    def grad(self, dy: Value, x: Value, sin: Value, cos: Value, y: Value) -> tuple[Value, None, None]:
        return self(dy, -sin, cos), None, None

    def _pairs(self) -> tuple[tuple, tuple]:
        """The index of each pair's first feature, and that of its second."""
        return np.s_[..., 0 : self.rotary_dim : 2], np.s_[..., 1 : self.rotary_dim : 2]


class RotaryHalves(RotaryPosEmbed):
    """The rotary embedding of Llama and Dolly, which pairs feature i with feature `i + rotary_dim // 2`."""

    def _pairs(self) -> tuple[tuple, tuple]:
        half = self.rotary_dim // 2
        return np.s_[..., :half], np.s_[..., half : self.rotary_dim]


class LayerNormDistributed(AddonsComposite):
    """Normalises rows whose features are spread over a group. It also gives each row's mean and inverse deviation."""

    grouping: Grouping
    epsilon: float

    def expand(self, x: Value, scale: Value, bias: Value) -> tuple[Value, ...]:
        check_float(x.type)
        check_same_dtype(x.type, scale.type, bias.type)
        check(
            x.rank == 2 and scale.shape == bias.shape == x.shape[1:],
            "Expected an input of shape [rows, features], and a scale and a bias of shape [features].",
        )
        mean = self._row_mean(widened(x))
        centred = widened(x) - mean
        inverse = 1 / Sqrt()(self._row_mean(centred * centred) + self.epsilon)
        y = centred * inverse * widened(scale) + widened(bias)
        return y.astype(x.dtype), *(column.reshape(x.shape[:1]).astype(x.dtype) for column in (mean, inverse))

    def grad(
        self, dys: tuple[Value | None, ...], x: Value, scale: Value, bias: Value, y: Value, *statistics: Value
    ) -> tuple[Value, ...]:
        dy = widened(dys[0] or zeros_like(y))
        mean, inverse = (widened(row).reshape((x.shape[0], 1)) for row in statistics)
        normal, dnormal = (widened(x) - mean) * inverse, dy * widened(scale)
        dx = (dnormal - self._row_mean(dnormal) - normal * self._row_mean(dnormal * normal)) * inverse
        return tuple(d.astype(x.dtype) for d in (dx, reduce_sum(dy * normal, (0,)), reduce_sum(dy, (0,))))

    def _row_mean(self, x: Value) -> Value:
        return AllReduce(self.grouping)(reduce_sum(x, (1,), keepdims=True)) / (x.shape[1] * self.grouping.size)


class SparseMatmul(AddonsOp):
    """`x @ A`, or `x @ A.T`, where the other inputs hold the constant `A`, of `shape`, in compressed sparse rows."""

    shape: tuple[int, int]
    transposed: bool = False

    def infer(self, x: TensorType, values: TensorType, columns: TensorType, starts: TensorType) -> list[TensorType]:
        inner, outer = self.shape[::-1] if self.transposed else self.shape
        check_float(x)
        check(x.rank >= 2 and x.shape[-1] == inner, f"Cannot multiply {list(x.shape)} by a sparse {[inner, outer]}.")
        return [x.with_shape((*x.shape[:-1], outer))]

    def forward(self, x: np.ndarray, values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
        matrix = scipy.sparse.csr_array((values, columns, starts), self.shape)
        product = x.reshape(-1, x.shape[-1]) @ (matrix.T if self.transposed else matrix)
        return product.reshape(*x.shape[:-1], product.shape[-1])

    def grad(self, dy: Value, x: Value, values: Value, columns: Value, starts: Value, y: Value) -> Value:
        return replace(self, transposed=not self.transposed)(dy, values, columns, starts)

    def flops(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        x, values = inputs[:2]
        return 2 * values.size * x.with_shape(x.shape[:-1]).size
