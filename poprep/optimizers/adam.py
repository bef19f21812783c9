"""The Adam family."""

from __future__ import annotations

from dataclasses import dataclass

from ipusim.ops.elementwise import Sqrt
from ipusim.value import Value
from poprep.optimizers.base import Optimizer, StateStore


@dataclass(frozen=True)
class Adam(Optimizer):
    beta1: float
    beta2: float
    eps: float

    def update(self, weight: Value, gradient: Value, divisor: int, states: StateStore) -> Value:
        m, v, t = states.state("Accl1___"), states.state("Accl2___"), states.state("Step___", scalar=True)
        s = gradient / (self.loss_scale * divisor)
        t = states.store(t, t + 1)
        m = states.store(m, self.beta1 * m + (1 - self.beta1) * s)
        v = states.store(v, self.beta2 * v + (1 - self.beta2) * s * s)
        x = m / (1 - t.lift(self.beta1) ** t) / (Sqrt()(v / (1 - t.lift(self.beta2) ** t)) + self.eps)
        return weight - self.learning_rate * (x + self.weight_decay * weight)
