"""From session options to the settings of the floating-point unit."""

from __future__ import annotations

import logging

from ipusim.ops.float8 import set_scale_checks
from ipusim.state import Numerics
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.options import SessionOptions
from poprep.training.model import Model

_log = logging.getLogger("popart.devicex")

_ENGINE_OPTIONS = {
    "enableStochasticRounding": "prng.enableStochasticRounding",
    "enableFloatingPointChecks": "debug.floatPointOpException",
}


def resolve_numerics(options: SessionOptions, device: DeviceInfo) -> None:
    """Set the two options to what `device` will do. Engine options can turn them on, and only IPUs have them."""
    for option, engine_option in _ENGINE_OPTIONS.items():
        wanted = getattr(options, option) or _is_on(options, engine_option)
        supported = device.type not in (DeviceType.Cpu, DeviceType.IpuModel)
        if wanted and not supported:
            _log.warning(f"{option} is ignored on a {device.type.name} device. Acquire an IPU to use it.")
        setattr(options, option, wanted and supported)


def apply_numerics(model: Model, options: SessionOptions) -> None:
    state = model.seeds.add_rounding_state() if options.enableStochasticRounding else None
    model.ir.numerics = numerics_for(options, state)
    set_scale_checks(model.ir, options.throwIfLog2ScaleTensorNotInRange)


def numerics_for(options: SessionOptions, rounding_state: str | None) -> Numerics:
    trap = options.enableFloatingPointChecks
    return Numerics("nan" if trap or _is_on(options, "debug.nanOverflowMode") else "clip", trap, rounding_state)


def _is_on(options: SessionOptions, engine_option: str) -> bool:
    return str(options.engineOptions.get(engine_option)).lower() == "true"
