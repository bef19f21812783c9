"""Ops that move data: to and from the host, streaming memory and other IPUs."""

from __future__ import annotations

import numpy as np

from ipusim.op import Op
from ipusim.types import TensorType, check
from ipusim.value import Value


class StreamOp(Op, abstract=True):
    """A transfer through a host stream. Lowering adds the stream's cursor as its last input and last output."""

    stream: str
    type: TensorType
    exact = True
    differentiable = False
    effect = "host"


class HostLoad(StreamOp):
    def infer(self) -> TensorType:
        return self.type


class HostStore(StreamOp):
    def infer(self, x: TensorType) -> tuple[()]:
        fits = (x.shape, x.dtype) == (self.type.shape, self.type.dtype)
        check(fits, f"Stream '{self.stream}' carries {self.type}, but the tensor is {x}.")
        return ()


class RemoteOp(Op, abstract=True):
    """A transfer to or from a remote buffer. The first input is the entry's index, which may differ by replica."""

    buffer: int
    exact = True
    differentiable = False

    @property
    def effect(self) -> str:  # type: ignore[override]
        return f"remote buffer {self.buffer}"

    @staticmethod
    def _check_entry(entry: TensorType) -> None:
        check(entry.size == 1 and entry.dtype.kind in "iu", f"The offset must be one integer, but got {entry}.")


class RemoteLoad(RemoteOp):
    type: TensorType

    def infer(self, entry: TensorType) -> TensorType:
        self._check_entry(entry)
        return self.type


class RemoteStore(RemoteOp):
    def infer(self, entry: TensorType, x: TensorType) -> tuple[()]:
        self._check_entry(entry)
        return ()


class IpuCopy(Op):
    """A copy between two IPUs of a replica. It changes no value, but reports count its bytes."""

    source: int
    destination: int
    exact = True

    def infer(self, x: TensorType) -> TensorType:
        return x

    def run(self, x: np.ndarray) -> np.ndarray:
        return x

    def is_compiled(self, x: TensorType) -> bool:
        return True

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return IpuCopy(self.destination, self.source)(dy)
