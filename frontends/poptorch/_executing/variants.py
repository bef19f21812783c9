"""The programs of one executor, each with the conditions under which it does what `forward` would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ipusim.wording import first_few
from poptorch._arguments import Arguments
from poptorch._executing.compiled import Compiled
from poptorch._guards.checking import Checker
from poptorch._guards.reads import Guard, Place
from poptorch._guards.values import Names
from poptorch._recording.environment import autocast_dtype
from poptorch._recording.interface import Interface
from poptorch._tensors import contents_checksum
from poptorch._torch_internals import without_overrides
from poptorch._weights import Weights
from poptorch.poptorch_core import Error

_MOST_VARIANTS = 64
_MOST_ENGINES = 4
"""An engine keeps scratch memory for its activations, so only the latest programs keep theirs."""
_MOST_COMPILATIONS = 32
_CALLS_FOR_A_COMPILATION = 8


@dataclass
class Invocation:
    """What a call would be compiled for, apart from the Python state that `forward` reads."""

    arguments: Arguments
    weights: Weights
    optimizer: str | None
    """A digest of what is compiled in, or None if the call makes no update."""

    @cached_property
    def names(self) -> Names:
        return {id(weight.tensor): name for name, weight in self.weights.items()}

    @cached_property
    def facts(self) -> dict[str, Any]:
        """By subjects that an error can name."""
        learns = self.optimizer is not None
        weights = {}
        with without_overrides():
            for name, x in self.weights.items():
                hooks = list(x.tensor._backward_hooks or ()) if learns and x.is_trained else None
                weights[f"'{name}'"] = x.tensor.shape, x.tensor.dtype, hooks
        return {
            **self.arguments.facts(self.names),
            **weights,
            "the optimizer": self.optimizer,
            "autocast": autocast_dtype(),
            "the default dtype": torch.get_default_dtype(),
        }


@dataclass(eq=False)
class Variant:
    """One recording, and its program, which other recordings may share."""

    facts: Mapping[str, Any]
    guards: Sequence[Guard]
    example: Arguments
    interface: Interface
    compiled: Compiled

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.guards)

    def differences(self, call: Invocation) -> Iterator[str]:
        """Name what is no longer as it was recorded."""
        if self.facts != call.facts:
            yield from (key for key in {**call.facts, **self.facts} if self.facts.get(key) != call.facts.get(key))
        yield from (guard.place.label for guard in self._checker.failing(call.names))
        for name, checksum in self.interface.fixed_buffers.items():
            if name in call.weights and contents_checksum(call.weights[name].tensor) != checksum:
                yield f"the value of '{name}'"

    def changed_tensors(self, call: Invocation) -> list[Place]:
        """Return the places whose floating-point tensor has another value now. It can be sent from now on."""
        return [
            guard.place
            for guard in self.guards
            if guard.tensors
            and all(x.is_floating_point() for x in guard.tensors)
            and guard.differs_in_values(call.names)
        ]


class Variants:
    """The most recently used comes first."""

    def __init__(self) -> None:
        self._all: list[Variant] = []
        self._strain = 0.0
        """Compilations, less an allowance for each call that needed none."""

    def __iter__(self) -> Iterator[Variant]:
        return iter(self._all)

    def find(self, call: Invocation) -> Variant | None:
        """Return a variant that serves the call."""
        self._strain = max(0, self._strain - 1 / _CALLS_FOR_A_COMPILATION)
        for variant in self._all:
            if variant.facts == call.facts and next(variant.differences(call), None) is None:
                self._all.remove(variant)
                return self.add(variant)
        return None

    def add(self, variant: Variant) -> Variant:
        self._all = [variant, *self._all[: _MOST_VARIANTS - 1]]
        return variant

    def note_compiling(self, call: Invocation) -> None:
        """Raise Error if nearly every call needs another program."""
        if self._strain >= _MOST_COMPILATIONS - 1:
            changes = first_few(self._all[0].differences(call), 4)
            raise Error(
                f"The model has been compiled more than {_MOST_COMPILATIONS} times in quick succession, because this "
                f"keeps changing: {changes}. Keep a number that changes in a tensor, and pad batches to a few shapes."
            )
        self._strain += 1

    def idle(self) -> list[Compiled]:
        """Return the programs that have not run for the longest."""
        return list(dict.fromkeys(variant.compiled for variant in self._all))[_MOST_ENGINES:]
