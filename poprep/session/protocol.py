"""All that passes between a front end's session and checkpoints, reports and the testing helpers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from poprep.compiler.optimizers.base import Optimizer
    from poprep.session.compilation import Compilation
    from poprep.session.core import SessionCore


@runtime_checkable
class Session(Protocol):
    """A PopART session, a PopXL session or a PopTorch executor."""

    def __poprep_session__(self, loading: bool = False) -> SessionCore:
        """Return the session's core. If `loading`, first get ready to be given new values and then to run."""


@dataclass(frozen=True)
class Traits:
    """What the front end knows of a session, and its Program does not say."""

    name: str = ""
    architecture: str = "ipu2"
    compilation: Compilation | None = None
    trains: bool = False
    optimizer: Optimizer | None = None
    """None if the program spells out its own updates."""
    constant_weights: bool = False
    """The session has compiled its weights in."""
    frozen: Collection[str] = ()
    """Constants of the Program that are weights of the model, and that a checkpoint may replace."""
    model_value: Callable[[str], np.ndarray | None] = lambda name: None
    """Gives the value with which the model came, for a tensor that is not among the Program's constants."""


def core_of(session: Session, loading: bool = False) -> SessionCore:
    """Return the core of a session of any front end. `loading` says that new values are about to be written."""
    if not isinstance(session, Session):
        raise TypeError(f"Expected a PopART or PopXL session, or a PopTorch model, but got {type(session).__name__}.")
    return session.__poprep_session__(loading)
