"""In-place updates of variables."""

from __future__ import annotations

from ipusim.value import zeros_like
from popxl.building import build, write
from popxl.tensor import Tensor


def accumulate_(t: Tensor, X: Tensor) -> Tensor:
    return copy_var_update_(t, t + X)


def accumulator_zero_(t: Tensor) -> Tensor:
    return Tensor(write(t._core, build(zeros_like, t._core)))


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    return Tensor(write(t._core, X._core))
