"""Telling a `torch.Generator` that `forward` seeds alike on every call from one that goes on.

PyTorch reports no seeding, so a model that passes a generator is recorded twice. A draw that finds the same state both
times is a constant. The device makes any other, from its own seed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


class GeneratorDraws:
    """The draws of one recording that name a generator."""

    def __init__(self, earlier: Sequence[bytes]) -> None:
        """`earlier` is `states` of the first recording."""
        self.states: list[bytes] = []
        """The state that each draw found."""
        self._earlier = earlier
        self._left: set[bytes] = set()
        """The states in which constant draws left their generators."""

    def is_fixed(self, generator: torch.Generator) -> bool:
        """Note a draw, and tell whether every call would get the same numbers from it."""
        state, number = _state(generator), len(self.states)
        self.states.append(state)
        if state in self._left or state in self._earlier[number : number + 1]:
            return True
        torch.rand((), generator=generator)  # Unless `forward` seeds it, the second recording finds another state.
        return False

    def draw(self, generator: torch.Generator, run: Callable[[], Any]) -> Any:
        """Make a fixed draw. The generator's next one is then fixed too."""
        result = run()
        self._left.add(_state(generator))
        return result


def _state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()
