"""What an optimizer is to the training transform."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ipusim.value import Value


class StateStore(Protocol):
    def state(self, prefix: str, scalar: bool = False) -> Value: ...

    def store(self, state: Value, value: Value) -> Value: ...


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float
    weight_decay: float
    loss_scale: float

    def update(self, weight: Value, gradient: Value, divisor: int, states: StateStore) -> Value:
        """Return the new weight. `gradient` is still multiplied by the loss scale and by `divisor`."""
        raise NotImplementedError
