"""Ops that compute."""

from __future__ import annotations

from ipusim.ops import activation, elementwise, loss
from popxl.building import build, write
from popxl.tensor import Tensor


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    return lhs + rhs


def scaled_add_(X: Tensor, Y: Tensor, a: float = 1.0, b: float = 1.0) -> Tensor:
    return Tensor(write(X._core, (a * X + b * Y)._core))


def sqrt(t: Tensor) -> Tensor:
    return Tensor(build(elementwise.Sqrt(), t._core))


def relu(t: Tensor) -> Tensor:
    return Tensor(build(activation.Relu(), t._core))


def softmax(t: Tensor, axis: int) -> Tensor:
    return Tensor(build(activation.Softmax(axis + len(t.shape) if axis < 0 else axis), t._core))


def nll_loss(probs: Tensor, labels: Tensor) -> Tensor:
    return Tensor(build(lambda x, y: loss.nll_loss(x, y, "mean"), probs._core, labels._core))
