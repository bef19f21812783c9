"""What a checkpoint needs to know of a session, or of a plain module."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ipusim.state import Variable
from ipusim.types import TensorType
from poprep.checkpoints.optimizer_state import scales_of
from poprep.checkpoints.selection import Choice, weight_of
from poprep.checkpoints.torch_layout import is_module, module_state
from poprep.job.distribution import Distribution, distribute
from poprep.session import SessionCore, core_of
from poprep.session.protocol import ModelState, model_of
from poprep_collectives import Grouping


@dataclass(frozen=True)
class Target:
    """A session's tensors, and the facts that decide which of a file's fit them."""

    variables: Mapping[str, Variable] = field(default_factory=dict)
    """Those that a checkpoint can set, with frozen weights as if they were variables."""
    frozen: Collection[str] = ()
    """The Program's constants among them, and the tensors that only the model holds."""
    read_only: Collection[str] = ()
    trains: bool = False
    optimizer: str | None = None
    """Its kind."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """The factor that each of the optimizer's tensors carries."""
    constant_weights: bool = False
    """The session compiled all its weights in."""
    constant: Callable[[str], np.ndarray | None] = lambda name: None
    """Gives the value of a tensor that cannot be replaced, but that another session might have as a variable."""
    model: ModelState | None = None
    in_model: Collection[str] = ()
    """The tensors of `model` that no Program holds."""

    def holder_of(self, name: str) -> str:
        """Return the key in `variables` for which a name in a file stands."""
        return self.model.tensors[name].holder if self.model and name in self.model.tensors else name

    def names_of(self, holder: str) -> list[str]:
        """Return a variable's names in a file. A tied weight has several."""
        return self._names.get(holder, [holder])

    def dtype_of(self, holder: str) -> np.dtype:
        """Return a variable's dtype in a file. A model's may have 64 bits, which a device lacks."""
        if self.model and holder in self._names:
            return self.model.tensors[self._names[holder][0]].dtype
        return self.variables[holder].type.dtype

    def is_chosen(self, holder: str, choice: Choice) -> bool:
        """Tell whether `choice` includes a variable under any of its names."""
        role = self.variables[holder].role
        weight = weight_of(holder, role) or holder
        return any(choice(holder.removesuffix(weight) + name, role) for name in self.names_of(weight))

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, tensor in self.model.tensors.items() if self.model else ():
            names.setdefault(tensor.holder, []).append(name)
        return names


def place_of(target: Any) -> tuple[SessionCore | None, Distribution]:
    """Return a session's core and its ranks. A plain module has no core, and each process loads its own."""
    if is_module(target):
        return None, distribute(1)
    core = core_of(target)
    return core, core.distribution


def target_of(session: Any, core: SessionCore | None) -> Target:
    """Describe a session, given its core, or else a plain module."""
    if core is None:
        return _with_model(Target(), module_state(session), Grouping((0,)))
    traits, everyone = core.traits, Grouping((0,) * core.program.replicas)
    frozen = {name: Variable(name, TensorType(x.shape, x.dtype), everyone) for name, x in core.frozen.items()}
    target = Target(
        variables=core.saved_variables | frozen,
        frozen=set(frozen),
        read_only=set(core.weights.read_only),
        trains=traits.trains,
        optimizer=traits.optimizer.kind if traits.optimizer else None,
        scales=scales_of(core, traits.optimizer),
        constant_weights=traits.constant_weights,
        constant=core.constant,
    )
    return _with_model(target, model, everyone) if (model := model_of(session)) else target


def constant_variables(core: SessionCore) -> set[str]:
    """Return those that no run writes. One in a remote buffer counts as written, since offsets can be computed."""
    written = {name for entry in core.program.entries.values() for name in entry.writes}
    return {name for name, variable in core.program.variables.items() if name not in written and not variable.remote}


def _with_model(target: Target, model: ModelState, everyone: Grouping) -> Target:
    """The weights become exactly the model's tensors."""
    weights = {
        x.holder: target.variables.get(x.holder) or Variable(x.holder, TensorType(x.shape, x.dtype), everyone)
        for x in model.tensors.values()
    }
    others = {
        name: replace(x, role="other_state") if x.role == "weight" else x
        for name, x in target.variables.items()
        if name not in weights
    }
    in_model = weights.keys() - target.variables.keys()
    return replace(
        target, variables=weights | others, frozen={*target.frozen, *in_model}, model=model, in_model=in_model
    )
