"""All that passes between a front end's session and checkpoints, reports and the testing helpers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from poprep.compiler.optimizers.base import Optimizer
    from poprep.session.compilation import Compilation
    from poprep.session.core import SessionCore

FrontEnd = Literal["popart", "popxl", "poptorch"]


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
    front_end: FrontEnd = "popart"
    """Whose option names advice and remedies use."""


class Stateful(Protocol):
    """Anything whose state a checkpoint can keep beside a session's."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class ModelTensor:
    """One entry of a model's `state_dict`."""

    holder: str
    """The variable that holds it or, if the Program has none, any name that only the entries tied to it share."""
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


class ModelOptimizer(Protocol):
    """Relates the program's optimizer object to the variables that hold its state."""

    owner: object
    entries: dict[str, tuple[int, str]]
    """For each variable, the parameter's number and the key under which the optimizer's `state_dict` has it."""

    def settings(self) -> dict[str, Any]:
        """Return the optimizer's `state_dict`, without those entries."""

    def check_groups(self, saved: Mapping[str, Any]) -> None:
        """Raise `popart_exception` if a `state_dict` is for other groups of parameters."""

    def load_settings(self, saved: Mapping[str, Any]) -> None:
        """Take the learning rate and the other settings from a `state_dict`."""

    def values(self, saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the variables' values that a whole `state_dict` gives, or raise `popart_exception`."""


@dataclass(frozen=True)
class ModelState:
    """A model as its own framework saves it. A session that has such a model returns this from `__poprep_model__`."""

    tensors: Mapping[str, ModelTensor]
    load: Callable[[Mapping[str, np.ndarray]], None]
    """Sets some of `tensors` in the model itself."""
    unsaved: Collection[str] = ()
    """The model's other tensors, such as buffers that are not persistent. A file may have them all the same."""
    extras: Mapping[str, Stateful] = field(default_factory=dict)
    """The entries of its `state_dict` that are not tensors."""
    optimizer: ModelOptimizer | None = None


def model_of(session: Session) -> ModelState | None:
    """Return the state of the session's model, or None if the Program's variables are all there is."""
    describe = getattr(session, "__poprep_model__", None)
    return describe() if describe else None


def runs_on(session: Session) -> Callable[[SessionCore], bool]:
    """Return a test of whether a core is the session's. One that compiles on demand has `__poprep_owns__`."""
    if owns := getattr(type(session), "__poprep_owns__", None):
        return partial(owns, session)
    return partial(operator.is_, core_of(session))


def core_of(session: Session, loading: bool = False) -> SessionCore:
    """Return the core of a session of any front end. `loading` says that new values are about to be written."""
    if not isinstance(session, Session):
        raise TypeError(f"Expected a PopART or PopXL session, or a PopTorch model, but got {type(session).__name__}.")
    return session.__poprep_session__(loading)
