"""What an optimizer is to the training transform: settings as plain data, and a rule for each weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, Protocol

import numpy as np

from ipusim.value import Value
from poprep.compiler import reserved
from poprep.compiler.optimizers.hyper import Hyper, Scalar

# The names of a weight's tensors, with {} for the weight's own.
WEIGHT = "{}"
ACCUMULATOR = reserved.ACCUM + "{}"
FIRST, SECOND, THIRD = reserved.ACCL1 + "{}", reserved.ACCL2 + "{}", reserved.ACCL3 + "{}"
STEP = reserved.STEP + "{}"

Settings = Mapping[str, Hyper]


@dataclass(frozen=True)
class Batching:
    """How the gradients of one update come together."""

    accumulation: int | None = None
    """Micro-batches for each update, or None without accumulation. A factor of 1 still has an accumulator."""
    replicas: int = 1
    reduction: Literal["sum", "mean", "running_mean"] = "sum"

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in one update."""
        return self.accumulation or 1

    @property
    def divisor(self) -> int:
        """What the optimizer must still divide the reduced gradient by."""
        return self.micro_batches * self.replicas if self.reduction == "mean" else 1


@dataclass(frozen=True)
class ClipGroup:
    """Weights whose gradients are clipped by their joint norm."""

    weights: tuple[str, ...] | None
    """None stands for all of them."""
    max_norm: float


@dataclass(frozen=True)
class State:
    """A variable that a rule keeps for its weight."""

    name: str
    dtype: np.dtype | None
    """None stands for the weight's."""
    initial: float | Callable[[np.ndarray], np.ndarray] = 0
    """A number, or a function of the weight's initial value."""
    scalar: bool = False
    collects: str | None = None
    """Each micro-batch adds its gradient times this hyper-parameter, and a read gives the sum over replicas."""
    scale: float = 1
    """The factor that it carries because of loss or velocity scaling. A restore converts it to the new session's."""


class Tensors(Protocol):
    """One weight's tensors as its rule sees them: float32, and perhaps only this replica's shard of each."""

    def gradient(self) -> Value:
        """Return the gradient of all micro-batches and replicas, still times the loss scale and `Batching.divisor`."""

    def read(self, name: str) -> Value:
        """Return the weight or one of its states, by a name such as `WEIGHT` or `FIRST`."""

    def write(self, name: str, value: Value) -> Value:
        """Store a new value and return it as stored, which is rounded if the variable has 16 bits."""

    def scalar(self, stem: str) -> Scalar:
        """Return one of `Rule.hyperparameters`."""

    def square_sum(self, x: Value) -> Value:
        """Return the sum of squares of the whole tensor, even if `x` is a shard."""


class Rule:
    """The update of one weight. `prepare` comes first, then any clipping of its result, then `apply`."""

    hyperparameters: Settings
    """The compound values that it reads, by the stems of their tensors' names."""
    states: tuple[State, ...] = ()
    accumulator: str | None = ACCUMULATOR
    """Where micro-batches sum their gradients. None if the rule then never asks for the gradient."""
    sums_gradients = False
    """Gradients are summed, and the rule does the dividing, even where a running mean is asked for."""

    def prepare(self, tensors: Tensors) -> Value:
        """Return the tensor that clipping scales."""
        raise NotImplementedError

    def unscaled(self, tensors: Tensors, prepared: Value) -> Value:
        """Return the tensor whose norm decides the clipping."""
        return prepared

    def apply(self, tensors: Tensors, prepared: Value) -> None:
        """Write the new weight and state, given the clipped result of `prepare`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's settings, as plain data. `rule` turns them into the arithmetic for one weight."""

    defaults: Settings
    specific: Mapping[str, Settings]
    """Complete settings for single weights."""
    loss_scale: Hyper
    clipping: tuple[ClipGroup, ...]
    accumulator_dtype: np.dtype | None
    _: KW_ONLY
    joins_groups: bool = False
    """A grouped weight's values are parts of one model, so means are over all replicas and clipping covers all groups.

    A front end always sets it or never does, so it is not among the facts of `compiled_in`.
    """

    @property
    def kind(self) -> str:
        """What its state means. Checkpoints store this text, so it must never change."""
        raise NotImplementedError

    def rule(self, weight: str | None, batching: Batching) -> Rule:
        """Return the rule of a weight, or with None that of all weights that have no settings of their own."""
        return self._rule(self.specific.get(weight or "", self.defaults), batching)

    def _rule(self, settings: Settings, batching: Batching) -> Rule:
        raise NotImplementedError

    def compiled_in(self) -> dict[str, str]:
        """Describe everything that shapes the Program: all but the values that are not const."""
        facts = {"the kind of optimizer": type(self).__name__, "lossScaling": _compiled_in(self.loss_scale)}
        for field in fields(self):
            if field.name not in ("defaults", "specific", "loss_scale", "joins_groups"):
                facts[field.name.replace("_", " ")] = str(getattr(self, field.name))
        owners = {"": self.defaults, **{f" of '{weight}'": settings for weight, settings in self.specific.items()}}
        for owner, settings in owners.items():
            facts.update({key + owner: _compiled_in(setting) for key, setting in settings.items()})
        return facts

    def fixed_values(self) -> dict[str, str]:
        """Describe what a replacement must share with this optimizer.

        As in PopART a const dampening may change, but only if every value that is computed from it is a variable.
        """
        facts = {key: text for key, text in self.compiled_in().items() if not key.startswith("dampening")}
        for weight in (None, *self.specific):
            owner = f" of '{weight}'" if weight else ""
            for stem, setting in self.rule(weight, Batching()).hyperparameters.items():
                facts[stem + owner] = f"const {np.float32(setting.value)!s}" if setting.fixed else "not const"
        return facts


def _compiled_in(setting: Hyper) -> str:
    return f"const {np.float32(setting.value)!s}" if setting.const else "not const"
