"""The op that runs a Python function on the host, in the middle of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field

import numpy as np

from ipusim.op import Op
from ipusim.types import TensorType, carrier


class HostCall(Op, abstract=True):
    """Calls `function` for each replica, with one array for each input. No file can hold it, so it is not listed."""

    label: str
    types: tuple[TensorType, ...]
    function: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]] = field(repr=False)
    differentiable = False
    effect = "host call"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def run_row(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return [y.astype(carrier(type.dtype)) for y, type in zip(self.function(inputs), self.types)]
