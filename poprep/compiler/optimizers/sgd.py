"""Stochastic gradient descent, in PopART's three variants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ipusim.ops.elementwise import Minimum
from ipusim.types import FLOAT32
from ipusim.value import Value
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import FIRST, STEP, WEIGHT, Batching, Optimizer, Rule, Settings, State, Tensors
from poprep.compiler.optimizers.hyper import plus, times

VELOCITY = reserved.ACCL + "{}"


@dataclass(frozen=True)
class Sgd(Optimizer):
    """The settings of SGD. Each weight's momentum decides which of the three variants it gets."""

    separate: bool
    """The velocity and the accumulator are two tensors."""
    velocity_dtype: np.dtype | None

    @property
    def kind(self) -> str:
        """The variants keep their velocities under different names, so they need not be told apart."""
        return "SGD"

    def _rule(self, settings: Settings, batching: Batching) -> Rule:
        if settings["momentum"].is_zero:
            return _Plain(self, settings, batching)
        return (_Separate if self.separate else _Combined)(self, settings, batching)


@dataclass(frozen=True)
class TorchSgd(Sgd):
    """SGD with PyTorch's dampening, which spares the first step."""

    def _rule(self, settings: Settings, batching: Batching) -> Rule:
        return _Torch(self, settings, batching)


class _Torch(Rule):
    def __init__(self, optimizer: Sgd, settings: Settings, batching: Batching) -> None:
        names = ("learningRate", "weightDecay", "momentum", "dampening", "velocityScaling")
        self.hyperparameters = {name: settings[name] for name in names}
        self.hyperparameters["gradientScaling"] = 1 / (optimizer.loss_scale * batching.divisor)
        self.nesterov, self.is_dampened = bool(settings["nesterov"].value), not settings["dampening"].is_zero
        if not settings["momentum"].is_zero:
            self.states = (State(FIRST, optimizer.velocity_dtype, scale=settings["velocityScaling"].value),)
            self.states += (State(STEP, FLOAT32, scalar=True),) if self.is_dampened else ()

    def prepare(self, tensors: Tensors) -> Value:
        return times(tensors.gradient(), tensors.scalar("gradientScaling"))

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        weight, momentum, scale = tensors.read(WEIGHT), tensors.scalar("momentum"), tensors.scalar("velocityScaling")
        step = added = plus(prepared, weight, tensors.scalar("weightDecay"))
        if self.states:
            if self.is_dampened:
                steps = tensors.read(STEP)
                added = added * (1 - Minimum()(steps, steps.lift(1)) * tensors.scalar("dampening"))
                tensors.write(STEP, steps + 1)
            velocity = times(tensors.write(FIRST, plus(times(added, scale), tensors.read(FIRST), momentum)), 1 / scale)
            step = plus(step, velocity, momentum) if self.nesterov else velocity
        tensors.write(WEIGHT, weight - times(step, tensors.scalar("learningRate")))


class _SgdRule(Rule):
    """What the three variants share: clipping acts on the gradient, by its norm without the loss scale."""

    def __init__(self, optimizer: Sgd, share: float) -> None:
        """The true gradient is the reduced one times `share`, over the loss scale."""
        self.hyperparameters = {"sgdGradientScaling": share / optimizer.loss_scale} if optimizer.clipping else {}

    def prepare(self, tensors: Tensors) -> Value:
        return tensors.gradient()

    def unscaled(self, tensors: Tensors, prepared: Value) -> Value:
        return times(prepared, tensors.scalar("sgdGradientScaling"))


class _Plain(_SgdRule):
    """SGD0: no velocity."""

    def __init__(self, optimizer: Sgd, settings: Settings, batching: Batching) -> None:
        super().__init__(optimizer, 1 / batching.divisor)
        rate = settings["learningRate"] * (1 - settings["dampening"])
        self.hyperparameters = {
            **self.hyperparameters,
            "scaledLearningRate0": rate / (optimizer.loss_scale * batching.divisor),
            "weightDecayScaleFactor0": 1 - rate * settings["weightDecay"],
        }

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        decayed = times(tensors.read(WEIGHT), tensors.scalar("weightDecayScaleFactor0"))
        tensors.write(WEIGHT, decayed - times(prepared, tensors.scalar("scaledLearningRate0")))


class _WithVelocity(_SgdRule):
    """What SGD1 and SGD2 share. Their hyper-parameters' names end in `digit`.

    With accumulation, SGD1 sums the velocities of `copies` replicas, so the learning rate is divided by that.
    """

    def __init__(self, digit: int, optimizer: Sgd, settings: Settings, share: float, copies: int = 1) -> None:
        super().__init__(optimizer, share)
        self.digit = digit
        self.nesterov = bool(settings["nesterov"].value)
        scale = settings["velocityScaling"] * copies
        damped = (1 - settings["dampening"]) * settings["velocityScaling"]
        self.hyperparameters = {
            **self.hyperparameters,
            f"scaledLearningRate{digit}": settings["learningRate"] / scale,
            f"scaledMomentum{digit}": settings["momentum"] / copies,
            f"dampeningScaleFactor{digit}": damped * (copies * share) / optimizer.loss_scale,
            "scaledWeightDecay1": damped * settings["weightDecay"],
        }
        if self.nesterov:
            self.hyperparameters |= {
                "momentum": settings["momentum"],
                f"nesterovGradScaleFactor{digit}": scale * share / optimizer.loss_scale,
                f"nesterovWeightDecay{digit}": scale * settings["weightDecay"],
            }

    def move_weight(self, tensors: Tensors, gradient: Value, velocity: Value) -> None:
        step = velocity
        if self.nesterov:
            step = times(gradient, tensors.scalar(f"nesterovGradScaleFactor{self.digit}"))
            step = plus(step, tensors.read(WEIGHT), tensors.scalar(f"nesterovWeightDecay{self.digit}"))
            step = plus(step, velocity, tensors.scalar("momentum"))
        tensors.write(WEIGHT, tensors.read(WEIGHT) - times(step, tensors.scalar(f"scaledLearningRate{self.digit}")))


class _Combined(_WithVelocity):
    """SGD1: gradients are added straight to the velocity, which already holds the momentum and the decay.

    A gradient that is clipped must be whole first, so then the micro-batches sum theirs in an accumulator.
    """

    sums_gradients = True

    def __init__(self, optimizer: Sgd, settings: Settings, batching: Batching) -> None:
        self.accumulates = batching.accumulation is not None and not optimizer.clipping
        share = 1 if batching.reduction == "sum" else 1 / (batching.micro_batches * batching.replicas)
        self.copies = 1 if batching.accumulation is None else batching.replicas
        super().__init__(1, optimizer, settings, share, self.copies)
        decay = np.float32(self.hyperparameters["scaledWeightDecay1"].value)
        collects = "dampeningScaleFactor1" if self.accumulates else None
        initial = (lambda weight: weight * decay) if decay else 0
        self.states = (State(VELOCITY, None, initial, collects=collects, scale=settings["velocityScaling"].value),)
        if self.accumulates:
            self.accumulator = VELOCITY + reserved.NESTEROV_SUFFIX if self.nesterov else None

    def prepare(self, tensors: Tensors) -> Value:
        """Without an accumulator there is no gradient, and `apply` does not read what this returns."""
        return tensors.gradient() if self.accumulator else tensors.read(VELOCITY)

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        velocity = tensors.read(VELOCITY)
        if not self.accumulates:
            velocity = plus(times(velocity, self.copies), prepared, tensors.scalar("dampeningScaleFactor1"))
        self.move_weight(tensors, prepared, velocity)
        carried = times(velocity, tensors.scalar("scaledMomentum1"))
        tensors.write(VELOCITY, plus(carried, tensors.read(WEIGHT), tensors.scalar("scaledWeightDecay1")))


class _Separate(_WithVelocity):
    """SGD2: the textbook velocity."""

    def __init__(self, optimizer: Sgd, settings: Settings, batching: Batching) -> None:
        super().__init__(2, optimizer, settings, 1 / batching.divisor)
        self.states = (State(FIRST, optimizer.velocity_dtype, scale=settings["velocityScaling"].value),)

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        velocity = times(tensors.read(FIRST), tensors.scalar("scaledMomentum2"))
        velocity = plus(velocity, prepared, tensors.scalar("dampeningScaleFactor2"))
        velocity = plus(velocity, tensors.read(WEIGHT), tensors.scalar("scaledWeightDecay1"))
        self.move_weight(tensors, prepared, tensors.write(FIRST, velocity))
