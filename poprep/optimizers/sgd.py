"""Stochastic gradient descent."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.value import Value
from poprep.optimizers.base import Optimizer, StateStore


@dataclass(frozen=True)
class Sgd(Optimizer):
    momentum: float

    def update(self, weight: Value, gradient: Value, divisor: int, states: StateStore) -> Value:
        step = gradient / (self.loss_scale * divisor) + self.weight_decay * weight
        if self.momentum:
            velocity = states.state("Accl1___")
            step = states.store(velocity, self.momentum * velocity + step)
        return weight - self.learning_rate * step
