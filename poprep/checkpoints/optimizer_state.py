"""Keeping an optimizer's state true to the session that it is loaded into: at that session's scale, or fresh."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ipusim.engine.rows import Rows
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import Batching, Optimizer, State
from poprep.compiler.training.sharding import filled
from poprep.files.dtypes import rescaled
from poprep.job.together import jointly
from poprep.session import SessionCore

_CALL = "a change of the optimizer's scale"
_FIRST_LOSS_SCALE = {reserved.LOSS_SCALE_FACTOR: 1, reserved.LOSS_SCALE_COUNTER: -1}

_restored: WeakKeyDictionary[SessionCore, tuple[int, Mapping[str, bool]]] = WeakKeyDictionary()
"""The tensors that a session's latest load brought to its scale, and the session's number of runs at that time."""


def scales_of(core: SessionCore, optimizer: Optimizer | None) -> dict[str, float]:
    """Return the factor that each tensor of the optimizer carries because of loss or velocity scaling."""
    if not optimizer or reserved.LOSS_SCALE_FACTOR not in core.program.variables:
        return {name: float(state.scale) for name, state in _states(core, optimizer).items()}
    # Automatic scaling uses the optimizer's scale times a factor. That product is what must survive a restore.
    neutral = replace(optimizer, loss_scale=replace(optimizer.loss_scale, value=1))
    scales = {name: float(state.scale) for name, state in _states(core, neutral).items()}
    return scales | {reserved.LOSS_SCALE_FACTOR: 1 / float(optimizer.loss_scale.value)}


def start_afresh(core: SessionCore, loaded: Collection[str], everything: bool) -> None:
    """Reset the state that was not `loaded`: that of the weights which were or, with `everything`, all of it."""
    variables, values, loaded = core.program.variables, {}, set(loaded)
    for name, state in _states(core, core.traits.optimizer).items():
        weight = name.removeprefix(state.name.format(""))
        if name not in loaded and (everything or weight in loaded):
            initial = state.initial(_by_group(core, weight)) if callable(state.initial) else state.initial
            values[name] = filled(variables[name], initial)
    for name, first in _FIRST_LOSS_SCALE.items():
        if everything and name in variables and name not in loaded and variables[name].role == "loss_scale":
            values[name] = filled(variables[name], first)
    if values:
        core.weights.store(values)
        core.weights_from_host(list(values))


def note_restored(core: SessionCore, names: Mapping[str, bool]) -> None:
    """Record that these tensors were just loaded at the session's scale, each with whether its replicas differ."""
    _restored[core] = core.runs, names


def replace_optimizer(core: SessionCore, optimizer: Optimizer) -> None:
    """Record a session's new optimizer. State that was restored, and that no run has used yet, follows its scale.

    A program restores first and only then sets its schedule's values, so the scale at the restore was never meant.
    """
    runs, names = _restored.get(core, (-1, {}))
    if runs == core.runs:
        before, after = scales_of(core, core.traits.optimizer), scales_of(core, optimizer)
        if factors := {name: after[name] / before[name] for name in names if before.get(name) != after.get(name)}:
            _rescale(core, factors, names)
    core.traits = replace(core.traits, optimizer=optimizer)


def _rescale(core: SessionCore, factors: Mapping[str, float], per_replica: Mapping[str, bool]) -> None:
    with core.weights.lock:
        old = core.weights.snapshot(list(factors), _CALL)

        def converted(name: str) -> Rows:
            rows, dtype = old.pop(name), core.program.variables[name].type.dtype
            return Rows(rescaled(rows.data, factors[name], dtype, name), rows.sharing)

        new = jointly(core.distribution, _CALL, lambda: {name: converted(name) for name in factors})
        with core.weights.loading(list(new)):
            for name, rows in new.items():
                core.weights.write_rows(name, rows, per_replica[name])


def _states(core: SessionCore, optimizer: Optimizer | None) -> dict[str, State]:
    """Each variable of optimizer state, with its rule's description. No description depends on the batching."""
    names = [name for name, variable in core.program.variables.items() if variable.role == "optimizer_state"]
    weights = dict.fromkeys(found["weight"] for found in map(reserved.STATE_NAME.fullmatch, names) if found)
    rules = {weight: optimizer.rule(weight, Batching()) for weight in weights} if optimizer else {}
    states = {state.name.format(weight): state for weight, rule in rules.items() for state in rule.states}
    return {name: states[name] for name in names if name in states}


def _by_group(core: SessionCore, name: str) -> np.ndarray:
    """A variable's value on the device, in its host shape."""
    variable, value = core.program.variables[name], core.weights_to_host([name])[name]
    if value.shape != variable.host_shape or variable.all_replicas:
        value = value.reshape(variable.grouping.replicas, -1)[variable.grouping.members[:, 0]]
    return value.reshape(variable.host_shape)
