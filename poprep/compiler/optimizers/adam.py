"""The Adam family: Adam, AdaMax and Lamb."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.ops.elementwise import Abs, Equal, Maximum, Minimum, Sqrt, where
from ipusim.types import FLOAT32
from ipusim.value import Value
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import (
    FIRST,
    SECOND,
    STEP,
    WEIGHT,
    Batching,
    Optimizer,
    Rule,
    Settings,
    State,
    Tensors,
)
from poprep.compiler.optimizers.hyper import Hyper, Scalar, average, is_number, plus, times

PREVIOUS_SCALE = reserved.PREVIOUS_LOSS_SCALING + "{}"

Mode = Literal["Adam", "AdamNoBias", "AdaMax", "Lamb", "LambNoBias"]


@dataclass(frozen=True)
class Adam(Optimizer):
    """The settings of Adam, AdaMax or Lamb."""

    mode: Mode
    l2_regularization: bool
    """Weight decay joins the gradient rather than the step."""
    state_dtypes: tuple[np.dtype | None, ...]
    scaled_state: bool
    """The moments keep the loss scale, so that float16 ones do not underflow."""

    @property
    def kind(self) -> str:
        """The mode, and whether the moments carry the loss scale."""
        return f"{self.mode} with scaled state" if self.scaled_state else self.mode

    def _rule(self, settings: Settings, batching: Batching) -> Rule:
        return _Adam(self, settings, batching)


class _Adam(Rule):
    def __init__(self, optimizer: Adam, settings: Settings, batching: Batching) -> None:
        self.optimizer = optimizer
        self.corrects_bias = not optimizer.mode.endswith("NoBias")
        scale = optimizer.loss_scale
        self.rescales = optimizer.scaled_state and not scale.const
        kept, removed = (scale, Hyper(1)) if optimizer.scaled_state else (Hyper(1), scale)
        self.hyperparameters = {
            "learningRate": settings["learningRate"],
            "weightDecay": settings["weightDecay"] * (kept if optimizer.l2_regularization else 1),
            "adamBeta1": settings["beta1"],
            "adamBeta2": settings["beta2"],
            "adamEps": settings["eps"] * kept,
            "maxWeightNorm": settings["maxWeightNorm"],
            "lossScaling": scale,
            "adamGradientScaling": 1 / (removed * batching.divisor),
        }
        first, second = optimizer.state_dtypes[:2]
        power = 1 if optimizer.mode == "AdaMax" else 2
        self.states = (State(FIRST, first, scale=kept.value), State(SECOND, second, scale=kept.value**power))
        if self.corrects_bias:
            self.states += (State(STEP, FLOAT32, scalar=True),)
        if self.rescales:
            self.states += (State(PREVIOUS_SCALE, FLOAT32, scale.value, scalar=True, scale=scale.value),)

    def prepare(self, tensors: Tensors) -> Value:
        s = times(tensors.gradient(), tensors.scalar("adamGradientScaling"))
        return plus(s, tensors.read(WEIGHT), tensors.scalar("weightDecay")) if self.optimizer.l2_regularization else s

    def unscaled(self, tensors: Tensors, prepared: Value) -> Value:
        return prepared / tensors.scalar("lossScaling") if self.optimizer.scaled_state else prepared

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        weight, rate = tensors.read(WEIGHT), tensors.scalar("learningRate")
        x = self._step(tensors, *self._moments(tensors, prepared))
        if not self.optimizer.l2_regularization:
            x = plus(x, weight, tensors.scalar("weightDecay"))
        if self.optimizer.mode.startswith("Lamb"):
            rate = rate * _trust_ratio(tensors, weight, x)
        tensors.write(WEIGHT, weight - times(x, rate))

    def _moments(self, tensors: Tensors, s: Value) -> tuple[Value, Value]:
        m, v, beta2 = tensors.read(FIRST), tensors.read(SECOND), tensors.scalar("adamBeta2")
        if self.rescales:
            previous = tensors.read(PREVIOUS_SCALE)
            change = tensors.scalar("lossScaling") / previous
            tensors.write(PREVIOUS_SCALE, tensors.scalar("lossScaling"))
            m, v = m * change, v * change  # PopART does not square it for v.
        v = Maximum()(times(v, beta2), Abs()(s)) if self.optimizer.mode == "AdaMax" else average(v, s * s, beta2)
        return tensors.write(FIRST, average(m, s, tensors.scalar("adamBeta1"))), tensors.write(SECOND, v)

    def _step(self, tensors: Tensors, m: Value, v: Value) -> Value:
        is_max = self.optimizer.mode == "AdaMax"
        if self.corrects_bias:
            t = tensors.write(STEP, tensors.read(STEP) + 1)
            m = m / (1 - t.lift(tensors.scalar("adamBeta1")) ** t)
            v = v if is_max else v / (1 - t.lift(tensors.scalar("adamBeta2")) ** t)
        return m / ((v if is_max else Sqrt()(v)) + tensors.scalar("adamEps"))


def _trust_ratio(tensors: Tensors, weight: Value, x: Value) -> Scalar:
    limit = tensors.scalar("maxWeightNorm")
    if is_number(limit, 0):
        return np.float32(1)
    step_norm = Sqrt()(tensors.square_sum(x))
    weight_norm = Minimum()(Sqrt()(tensors.square_sum(weight)), x.lift(limit))
    undefined = Equal()(Minimum()(weight_norm, step_norm), x.lift(0))
    return where(undefined, 1, weight_norm) / where(undefined, 1, step_norm)
