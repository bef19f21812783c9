"""Running ops at once on host arrays, for constant folding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipusim.formats import round_to
from ipusim.op import Composite, Op, as_tuple, emitting
from ipusim.pool import kernel_environment
from ipusim.types import TensorType, carrier
from ipusim.value import Value


class _Array(Value):
    def __init__(self, type: TensorType, row: np.ndarray) -> None:
        super().__init__(type)
        self.row = np.ascontiguousarray(row, carrier(type.dtype))


class _Eager:
    def emit(self, op: Op, inputs: Sequence[_Array]) -> tuple[_Array, ...]:
        if isinstance(op, Composite):
            return as_tuple(op.expand(*inputs))
        types = op.output_types([x.type for x in inputs])
        outputs = tuple(map(_Array, types, as_tuple(op.run(*(x.row for x in inputs)))))
        return outputs if op.exact else tuple(_Array(y.type, round_to(y.row, y.dtype)) for y in outputs)

    def constant(self, data: np.ndarray) -> _Array:
        return _Array(TensorType(data.shape, data.dtype), data[None])


def evaluate(op: Op, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return what `op` gives on one replica. It must have a kernel."""
    with emitting(_Eager()) as eager, kernel_environment():
        return [y.row[0, ...].astype(y.dtype) for y in eager.emit(op, [eager.constant(x) for x in inputs])]
