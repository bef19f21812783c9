"""From session options to the settings of the floating-point unit."""

from __future__ import annotations

import numpy as np

from ipusim.ops.float8 import set_scale_checks
from ipusim.state import Numerics
from ipusim.types import check
from popart.options import SessionOptions
from poprep.compiler.training.model import Model

_ENGINE_OPTIONS = {
    "enableStochasticRounding": "prng.enableStochasticRounding",
    "enableFloatingPointChecks": "debug.floatPointOpException",
}


def resolve_numerics(options: SessionOptions) -> None:
    """Turn on each of the two options that an engine option asks for. Every kind of device has both."""
    for option, engine_option in _ENGINE_OPTIONS.items():
        setattr(options, option, getattr(options, option) or _is_on(options, engine_option))


def requested_seed(options: SessionOptions) -> np.ndarray | None:
    """Return the low and the high word of the engine option 'prng.seed', if it is set."""
    if (text := options.engineOptions.get("prng.seed")) is None:
        return None
    check(
        str(text).isdecimal() and int(text) < 2**64,
        f"The engine option 'prng.seed' must be a whole number from 0 to 2**64 - 1, but it is {text!r}.",
    )
    return np.array(divmod(int(text), 2**32)[::-1], np.uint32)


def apply_numerics(model: Model, options: SessionOptions) -> None:
    state = model.seeds.add_rounding_state() if options.enableStochasticRounding else None
    model.ir.numerics = numerics_for(options, state)
    set_scale_checks(model.ir, options.throwIfLog2ScaleTensorNotInRange)


def numerics_for(options: SessionOptions, rounding_state: str | None) -> Numerics:
    trap = options.enableFloatingPointChecks
    return Numerics("nan" if trap or _is_on(options, "debug.nanOverflowMode") else "clip", trap, rounding_state)


def _is_on(options: SessionOptions, engine_option: str) -> bool:
    return str(options.engineOptions.get(engine_option)).lower() == "true"
