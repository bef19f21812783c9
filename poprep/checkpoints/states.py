"""What `state_dict()` returns, as JSON and arrays from which every value comes back in its own type."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.metadata import MetadataDecoder, MetadataEncoder
from poprep.files.dtypes import as_array, as_tensor, import_torch

_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict, Counter, OrderedDict, np.ndarray)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
    "range": range,
    "complex": complex,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "Namespace": lambda items: argparse.Namespace(**items),
    "Tensor": as_tensor,
    "Parameter": lambda array, learns: import_torch().nn.Parameter(as_tensor(array), learns),
    "Size": lambda lengths: import_torch().Size(lengths),
    "device": lambda name: import_torch().device(name),
    "dtype": lambda name: {str(x): x for x in vars(import_torch()).values() if type(x).__name__ == "dtype"}[name],
}


def encoded_state(state: Any, group: str, label: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return JSON, and arrays by the paths of datasets in `group`. `label` names the state in an error."""
    encoder = _StateEncoder(group)
    try:
        return encoder.encode(state), encoder.arrays
    except RecursionError:
        raise popart_exception(f"The state of {label} contains itself, or is nested too deeply.") from None
    except popart_exception as error:
        raise popart_exception(f"In the state of {label}: {error}") from None


def decoded_state(encoded: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Undo `encoded_state`. `read` returns a new array, given its dataset's path."""
    decoder = MetadataDecoder(read)
    decoder.tags["$object"] = lambda call: _BUILDERS[call[0]](*decoder.decode(call[1:]))
    return decoder.decode(encoded)


class _StateEncoder(MetadataEncoder):
    def encode(self, value: Any) -> Any:
        if type(value) in _PLAIN or isinstance(value, np.generic | os.PathLike):
            return super().encode(value)
        builder, *arguments = self._parts(value)
        return {"$object": [builder, *map(self.encode, arguments)]}

    def _parts(self, value: Any) -> tuple[Any, ...]:
        """Return a key of `_BUILDERS`, and the arguments with which that makes the value."""
        kind = type(value)
        if kind in (set, frozenset):  # Sorted, so that equal sets give equal JSON in every process.
            return kind.__name__, sorted(value, key=lambda item: json.dumps(self.encode(item)))
        if kind is deque:
            return "deque", list(value), value.maxlen
        if kind is range:
            return "range", value.start, value.stop, value.step
        if kind is complex:
            return "complex", value.real, value.imag
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", value.default_factory.__name__, dict(value)
        if kind is argparse.Namespace:
            return "Namespace", vars(value)
        if torch := sys.modules.get("torch"):
            if isinstance(value, torch.nn.Parameter):
                return "Parameter", as_array(value, "a parameter"), value.requires_grad
            if isinstance(value, torch.Tensor):
                return "Tensor", as_array(value, "a tensor")
            if kind in (torch.Size, torch.device, torch.dtype):
                return kind.__name__, list(value) if kind is torch.Size else str(value)
        raise popart_exception(
            f"A value of type {kind.__name__} could not be restored without pickle: {value!r:.80}. Let state_dict() "
            "return numbers, text, bytes, paths, arrays and tensors, in Python's own containers."
        )
