"""Moving an optimizer's state between a device and the `state_dict` of a `poptorch.optim` object."""

from __future__ import annotations

from poprep.session import SessionCore
from poptorch._logging import logger
from poptorch._tensors import to_array, to_tensor
from poptorch.optim import DeviceState
from poptorch.poptorch_core import Error

_STATE_ROLES = ("optimizer_state", "loss_scale")


def read_state(core: SessionCore) -> DeviceState:
    """Return copies of the state and of the hyper-parameters."""
    names = _state_names(core)
    state = core.weights_to_host(names) if core.weights.sent >= set(names) else {x: core.host[x].copy() for x in names}
    settings = {name: core.host[name] for name, v in core.program.variables.items() if v.role == "hyperparameter"}
    return {
        "ipu_state": {name: to_tensor(array) for name, array in state.items()},
        "ipu_param": {name: to_tensor(array.copy()) for name, array in settings.items()},
    }


def write_state(core: SessionCore, saved: DeviceState) -> None:
    """Send the state, or nothing if a part does not fit. Hyper-parameters follow from the optimizer's groups."""
    names, state, values = _state_names(core), saved["ipu_state"], {}
    for name in (name for name in names if name in state):
        variable = core.program.variables[name]
        values[name] = to_array(state[name], name).astype(variable.type.dtype)
        if values[name].shape != variable.host_shape:
            raise Error(
                f"The optimizer's state '{name}' has the shape {list(values[name].shape)}, but this model's has "
                f"{list(variable.host_shape)}. Use a new optimizer, or load this model's own state."
            )
    if unmatched := sorted(state.keys() ^ names):
        logger.warning(
            f"The optimizer's saved state and this model's differ in {', '.join(unmatched[:4])}"
            f"{' and more' * (len(unmatched) > 4)}. State that was not saved stays as it is."
        )
    core.weights.store(values)
    core.weights_from_host(list(values))


def _state_names(core: SessionCore) -> list[str]:
    return [name for name, variable in core.program.variables.items() if variable.role in _STATE_ROLES]
