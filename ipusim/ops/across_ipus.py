"""Ops that span the IPUs of one replica."""

from __future__ import annotations

import functools

import numpy as np

from ipusim.errors import popart_exception
from ipusim.op import Op
from ipusim.types import TensorType, check
from ipusim.value import Value, zeros_like
from poprep_collectives import Operator


class AcrossIpus(Op, abstract=True):
    """By default, input i and output i are on `ipus[i % len(ipus)]`."""

    ipus: tuple[int, ...]

    def input_ipu(self, index: int) -> int:
        return self.ipus[index % len(self.ipus)]

    def output_ipu(self, index: int) -> int:
        return self.input_ipu(index)


class IpuAllReduce(AcrossIpus):
    """Reduce one value from each IPU. The forward or the backward pass may be switched off, and is then a copy."""

    operator: Operator = Operator.ADD
    forward: bool = True
    backward: bool = True

    def infer(self, *xs: TensorType) -> tuple[TensorType, ...]:
        check(len(xs) == len(self.ipus), f"Expected an input for each of the IPUs {list(self.ipus)}.")
        check(len({(x.shape, x.dtype) for x in xs}) == 1, "The inputs must have one shape and dtype.")
        return xs

    def run(self, *xs: np.ndarray) -> tuple[np.ndarray, ...]:
        operator = self.operator
        if not self.forward or operator is Operator.LOCAL:
            return xs
        total = functools.reduce(operator.combine, map(operator.prepare, xs))
        return (operator.finish(total, len(xs), xs[0].dtype),) * len(xs)

    def grad(self, dy: Value | tuple[Value | None, ...], *xs_and_ys: Value) -> tuple[Value, ...]:
        if self.operator not in (Operator.ADD, Operator.MEAN):
            raise popart_exception(f"An all-reduce with '{self.operator.value}' has no gradient: use add or mean.")
        dys = [given or zeros_like(x) for given, x in zip(dy if isinstance(dy, tuple) else (dy,), xs_and_ys)]
        return IpuAllReduce(self.ipus, self.operator, self.backward, self.forward).apply(*dys)
