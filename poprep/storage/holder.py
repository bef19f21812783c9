"""What checkpoints need to know of a session, whichever front end made it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np

from ipusim.state import Variable
from poprep.session import SessionCore

# Accumulators are zero between runs, and hyper-parameters come from the session's optimizer.
_SAVED_ROLES = ("weight", "optimizer_state", "loss_scale", "seed", "rng_state")


class Holder(ABC):
    """A session has one at `_holder`."""

    core: SessionCore
    trains: bool
    constant_weights = False
    """The session compiled its weights in."""
    read_only: Collection[str] = ()

    @property
    def variables(self) -> dict[str, Variable]:
        return {name: v for name, v in self.core.program.variables.items() if v.role in _SAVED_ROLES}

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a tensor that another session of this model might have as a variable."""
        return self.core.program.constants.get(name)

    @abstractmethod
    def device_is_current(self, name: str) -> bool:
        """Tell whether a variable that has been sent is at least as new on the device as on the host."""

    @abstractmethod
    def begin_load(self) -> bool:
        """Get ready for new values, and tell whether the device takes them now rather than when it is attached."""

    @abstractmethod
    def store(self, name: str, value: np.ndarray) -> None:
        """Give the host's copy this value. The device may use the array's memory, so it must never be written to."""

    @abstractmethod
    def end_load(self, names: Collection[str]) -> None:
        """Leave the session ready to run."""


def holder_of(session: Any) -> Holder:
    if not isinstance(holder := getattr(session, "_holder", None), Holder):
        raise TypeError(f"Expected a PopART or PopXL session, but got {type(session).__name__}.")
    return holder
