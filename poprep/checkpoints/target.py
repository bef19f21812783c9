"""What a checkpoint needs to know of a session."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ipusim.state import Variable
from ipusim.types import TensorType
from poprep.checkpoints.optimizer_state import scales_of
from poprep.session import SessionCore
from poprep_collectives import Grouping


@dataclass(frozen=True)
class Target:
    """A session's tensors, and the facts that decide which of a file's fit them."""

    variables: Mapping[str, Variable]
    """Those that a checkpoint holds, with frozen weights as if they were variables."""
    frozen: Collection[str]
    read_only: Collection[str]
    trains: bool
    optimizer: str | None
    """Its kind."""
    scales: Mapping[str, float]
    """The factor that each of the optimizer's tensors carries."""
    constant_weights: bool
    """The session compiled all its weights in."""
    constant: Callable[[str], np.ndarray | None]
    """Gives the value of a tensor that cannot be replaced, but that another session might have as a variable."""


def target_of(core: SessionCore) -> Target:
    """Describe a session."""
    traits, everyone = core.traits, Grouping((0,) * core.program.replicas)
    frozen = {name: Variable(name, TensorType(x.shape, x.dtype), everyone) for name, x in core.frozen.items()}
    return Target(
        variables=core.saved_variables | frozen,
        frozen=set(frozen),
        read_only=set(core.weights.read_only),
        trains=traits.trains,
        optimizer=traits.optimizer.kind if traits.optimizer else None,
        scales=scales_of(core, traits.optimizer),
        constant_weights=traits.constant_weights,
        constant=core.constant,
    )
