"""The global random generators of Python, NumPy and PyTorch, as one of a checkpoint's extras."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from poprep.files.dtypes import import_torch


class HostRandomState:
    """The state of `random`, `np.random` and, if it has been imported, `torch`. Pass it among the `extras`.

    A generator that the program has made, such as `np.random.default_rng(0)`, is not covered.
    """

    def state_dict(self) -> dict[str, Any]:
        """Return each generator's state, in Python's own types."""
        state = {"python": random.getstate(), "numpy": _as_lists(np.random.get_state(legacy=False))}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy().tobytes()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the generators that `state` has."""
        if "python" in state:
            random.setstate(state["python"])
        if "numpy" in state:
            np.random.set_state(state["numpy"])
        if "torch" in state and find_spec("torch"):
            torch = import_torch()
            torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))


def random_state_for(instance: int, states: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Return an instance's state, given those of a job with another number of instances.

    An added instance takes only the generators that all had in common, so that it repeats no other's own numbers.
    """
    if instance < len(states):
        return states[instance]
    return {key: value for key, value in states[0].items() if all(other.get(key) == value for other in states)}


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


host_random_state = HostRandomState()
