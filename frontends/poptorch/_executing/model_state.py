"""An executor's model and optimizer, described for checkpoints in PyTorch's own terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.torch_layout import module_state
from poprep.session import SessionCore
from poprep.session.protocol import ModelState
from poptorch import optim
from poptorch._executing.optimizer_state import OptimizerState, state_layout
from poptorch._executing.runner import Runner
from poptorch._weights import Weights
from poptorch.poptorch_core import Error

_MEMBERS = ("params", "param_names")


def model_state(runner: Runner) -> ModelState:
    """Describe the model of the runner's current program."""
    weights, core = runner.weights(), runner.compiled.core
    state = module_state(runner.module, {id(x.tensor): name for name, x in weights.items()})
    return replace(state, optimizer=_Optimizer(runner.optimizer, weights, core) if core.traits.optimizer else None)


class _Optimizer:
    """A `ModelOptimizer`. It never touches `optimizer.state`, which would fetch all of it from the device."""

    def __init__(self, optimizer: Any, weights: Weights, core: SessionCore) -> None:
        assert core.traits.optimizer
        self.owner, self._core = optimizer, core
        trained = core.traits.optimizer.specific
        self._trained = {name: x.tensor for name, x in weights.items() if name in trained}
        self._layout = dict(state_layout(core.traits.optimizer, self._trained))
        self._parameters = [x for group in optimizer.param_groups for x in group["params"]]
        index = {id(x): number for number, x in enumerate(self._parameters)}
        self.entries = {
            name: (index[id(self._trained[weight])], key)
            for name, (weight, key, _) in self._layout.items()
            if name in core.program.variables and id(self._trained[weight]) in index
        }

    def settings(self) -> dict[str, Any]:
        numbers = iter(range(len(self._parameters)))
        groups = [{**group, "params": [next(numbers) for _ in group["params"]]} for group in self.owner.param_groups]
        own = {"ipu_state": None, "ipu_param": None} if isinstance(self.owner, optim.Optimizer) else {}
        return {"state": {}, "param_groups": groups, **own}

    def check_groups(self, saved: Mapping[str, Any]) -> None:
        theirs, ours = (
            [len(x["params"]) for x in groups] for groups in (saved["param_groups"], self.owner.param_groups)
        )
        if theirs != ours:
            raise popart_exception(
                f"The saved optimizer has groups of {theirs} parameters, but this one has {ours}. Make it as it was "
                "then, or load only='weights', without the optimizer and its scheduler among the extras."
            )

    def load_settings(self, saved: Mapping[str, Any]) -> None:
        for group, settings in zip(self.owner.param_groups, saved["param_groups"]):
            group.update({key: value for key, value in settings.items() if key not in _MEMBERS})

    def values(self, saved: Mapping[str, Any]) -> dict[str, np.ndarray]:
        self.check_groups(saved)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        entries = [saved["state"].get(key, {}) for key in keys]
        theirs = {key for entry in entries for key, value in entry.items() if value is not None} - {"step"}
        if theirs and (ours := {key for _, key in self.entries.values()} - {"step"}) and theirs != ours:
            raise popart_exception(f"The saved optimizer keeps {sorted(theirs)}, but this one keeps {sorted(ours)}.")
        stand_in = SimpleNamespace(
            state={x: entry for x, entry in zip(self._parameters, entries) if entry},
            _kept={"ipu_state": saved.get("ipu_state") or {}},
        )
        try:
            return OptimizerState().device_values(stand_in, self._layout, self._trained, self._core)
        except Error as error:
            raise popart_exception(str(error)) from None
