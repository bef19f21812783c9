"""The Adaptive family: AdaGrad, RMSProp and AdaDelta."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.ops.elementwise import Sqrt
from ipusim.value import Value
from poprep.compiler.optimizers.base import (
    FIRST,
    SECOND,
    THIRD,
    WEIGHT,
    Batching,
    Optimizer,
    Rule,
    Settings,
    State,
    Tensors,
)
from poprep.compiler.optimizers.hyper import average, plus, times

Mode = Literal["AdaGrad", "RMSProp", "CenteredRMSProp", "AdaDelta"]


@dataclass(frozen=True)
class Adaptive(Optimizer):
    """The settings of AdaGrad, RMSProp or AdaDelta."""

    mode: Mode
    l2_regularization: bool
    """Weight decay joins the gradient rather than the step."""
    state_dtypes: tuple[np.dtype | None, ...]
    tensorflow_variant: bool
    """For RMSProp: the mean square starts at 1, eps goes under the root, and momentum includes the learning rate."""

    @property
    def kind(self) -> str:
        """The mode."""
        return self.mode

    def _rule(self, settings: Settings, batching: Batching) -> Rule:
        return _Adaptive(self, settings, batching)


class _Adaptive(Rule):
    def __init__(self, optimizer: Adaptive, settings: Settings, batching: Batching) -> None:
        self.optimizer = optimizer
        self.has_momentum = not settings["momentum"].is_zero
        self.hyperparameters = {
            "learningRate": settings["learningRate"],
            "weightDecay": settings["weightDecay"],
            "adaptiveAlpha": settings["alpha"],
            "adaptiveMomentum": settings["momentum"],
            "adaptiveEps": settings["eps"],
            "adaptiveGradientScaling": 1 / (optimizer.loss_scale * batching.divisor),
        }
        first, second, third = optimizer.state_dtypes
        self.states = (State(FIRST, first, int(optimizer.tensorflow_variant)),)
        if optimizer.mode in ("CenteredRMSProp", "AdaDelta"):
            self.states += (State(SECOND, second),)
        if self.has_momentum:
            self.states += (State(THIRD, third),)

    def prepare(self, tensors: Tensors) -> Value:
        s = times(tensors.gradient(), tensors.scalar("adaptiveGradientScaling"))
        return plus(s, tensors.read(WEIGHT), tensors.scalar("weightDecay")) if self.optimizer.l2_regularization else s

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        weight, rate = tensors.read(WEIGHT), tensors.scalar("learningRate")
        x = self._step(tensors, prepared)
        if self.has_momentum:
            if self.optimizer.tensorflow_variant:
                x, rate = times(x, rate), np.float32(1)
            x = tensors.write(THIRD, plus(x, tensors.read(THIRD), tensors.scalar("adaptiveMomentum")))
        if not self.optimizer.l2_regularization:
            x = plus(x, weight, tensors.scalar("weightDecay"))
        tensors.write(WEIGHT, weight - times(x, rate))

    def _step(self, tensors: Tensors, s: Value) -> Value:
        mode, alpha, eps = self.optimizer.mode, tensors.scalar("adaptiveAlpha"), tensors.scalar("adaptiveEps")
        squares = tensors.read(FIRST)
        squares = tensors.write(FIRST, squares + s * s if mode == "AdaGrad" else average(squares, s * s, alpha))
        if mode == "AdaDelta":
            x = s * Sqrt()(tensors.read(SECOND) + eps) / Sqrt()(squares + eps)
            tensors.write(SECOND, average(tensors.read(SECOND), x * x, alpha))
            return x
        if mode == "CenteredRMSProp":
            mean = tensors.write(SECOND, average(tensors.read(SECOND), s, alpha))
            squares = squares - mean * mean
        return s / (Sqrt()(squares + eps) if self.optimizer.tensorflow_variant else Sqrt()(squares) + eps)
