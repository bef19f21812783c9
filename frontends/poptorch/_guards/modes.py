"""Which training flags an executor runs with.

An executor follows `train()` and `eval()` on its model. But programs also keep a training and an inference executor of
one model, and switch the model's mode for one of them alone. So an executor ignores a switch once one of the other kind
has been made or called in the mode that suits it, or if the switch directly follows the making of such a one.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

Flags = dict[torch.nn.Module, bool]

_everyone: weakref.WeakSet[Modes] = weakref.WeakSet()


class Modes:
    """One executor's view of its model's `training` flags."""

    def __init__(self, module: torch.nn.Module, trains: bool) -> None:
        self._module, self._trains = module, trains
        self._seen = self._own = _flags(module)
        self._started_in_eval = not module.training
        self.was_told_to_evaluate = False
        """`eval()` was called on the executor itself, and the model has stayed in that mode."""
        self.trained_with: Flags | None = None
        """The flags of its latest call in training mode."""
        self.lacks_loss_in_eval = False
        self._is_newest = True
        """No executor of the model has been called since this one was made."""
        _everyone.add(self)
        self._claim()

    @property
    def was_switched_to_eval(self) -> bool:
        """The model has left training mode since it was wrapped, and not for another executor's sake."""
        return not (self._own[self._module] or self._started_in_eval)

    def set(self, training: bool) -> None:
        """Switch the model's mode for this executor, whatever others do."""
        self._module.train(training)
        self._seen = self._own = _flags(self._module)
        self.was_told_to_evaluate = not training
        self._claim()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Catch up with the model, and give it this executor's flags during the block."""
        for other in self._others():
            if other._is_newest and not other._trains:
                other._follow()
            other._is_newest = False
        self._is_newest, now = False, self._follow()
        if self._trains and self._own[self._module]:
            self.trained_with = self._own
        self._imposed: list[torch.nn.Module] = []
        try:
            if self._own is not now:
                self.impose(self._own)
            yield
        finally:
            for part in self._imposed:
                part.training = now[part]

    def impose(self, flags: Flags) -> None:
        """Give the model these flags for the rest of the block of `applied`."""
        for part in [part for part in self._seen if flags.get(part, part.training) != part.training]:
            part.training = flags[part]
            self._imposed.append(part)

    def _follow(self) -> Flags:
        if (now := _flags(self._module)) != self._seen:
            is_switch = now[self._module] != self._seen[self._module]
            kept = {part: flag for part, flag in self._own.items() if now.get(part) == self._seen.get(part, flag)}
            self._seen, self._own = now, now if is_switch else now | kept
            self.was_told_to_evaluate &= not self._own[self._module]
            self._started_in_eval &= not self._own[self._module]
        self._claim()
        return now

    def _claim(self) -> None:
        if self._seen[self._module] == self._trains:
            for other in self._others():
                if other._own[other._module] == other._trains:
                    other._seen = other._seen | {part: self._seen[part] for part in other._seen if part in self._seen}

    def _others(self) -> list[Modes]:
        """Return the executors of the other kind that share modules with this one."""
        others = (other for other in _everyone if other._trains != self._trains)
        return [other for other in others if other._module in self._seen or self._module in other._seen]


def _flags(module: torch.nn.Module) -> Flags:
    return {part: part.training for part in module.modules()}
