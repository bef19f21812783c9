"""Copying a module's weights to its device and back, and knowing when that is due."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from poprep.session import SessionCore
from poptorch._executing import staleness
from poptorch._logging import logger
from poptorch._tensors import to_tensor
from poptorch._torch_internals import without_overrides
from poptorch._weights import Weight, named_tensors
from poptorch.poptorch_core import Error

_clock = itertools.count(1)
_changed_at = WeakIdKeyDictionary()
"""When an executor last changed each tensor. The other executors that hold it then copy it before they run."""


class Transfers:
    """The link between one program's variables and the tensors that they were made from."""

    def __init__(
        self, module: torch.nn.Module, weights: Sequence[Weight], core: SessionCore, fixed: Mapping[str, np.ndarray]
    ) -> None:
        """`fixed` holds the buffers whose values `forward` read in Python."""
        self._module, self._core, self._fixed = module, core, fixed
        self.weights = {weight.name: weight for weight in weights}
        self.stale: set[str] = set()
        """The device's copy of these is the newer."""
        self._copied_at: dict[str, int] = {}
        self._versions: dict[str, int] = {}
        self._note_copied(self.weights)

    def send(self, names: Collection[str] | None = None) -> None:
        """Give the device the module's present values, by default of all weights."""
        names = list(self.weights if names is None else names)
        self._forget(names)
        present = named_tensors(self._module)
        for name in names:
            weight = self.weights[name]
            weight.tensor = present.get(name, weight.tensor)
            value = weight.host_value()
            if name in self._fixed and not np.array_equal(value, self._fixed[name]):
                raise Error(
                    f"The buffer '{name}' has changed, but `forward` read its value in Python, so the program depends "
                    "on it. Call destroy() to compile the model anew."
                )
            self._core.weights.store({name: value})
        self._core.weights_from_host(names)
        self._note_copied(names)

    def fetch(self, names: Collection[str]) -> None:
        """Fill the module's tensors with the device's values."""
        values = self._core.weights_to_host([name for name in self.weights if name in names])
        self._forget(names)
        for name, array in values.items():
            tensor, value = self.weights[name].tensor, to_tensor(array)
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape == value.shape:
                    tensor.detach().copy_(value)
                else:
                    tensor.data = value.to(tensor.dtype)
        self._note_copied(values)

    def mark_stale(self, names: Collection[str], fetch: Callable[[], Any]) -> None:
        """The device has changed these weights, so call `fetch` before the module next uses one."""
        if new := [name for name in names if name not in self.stale]:
            self.stale.update(new)
            staleness.mark(self._tensors(new), fetch)
            self.announce(new)

    def announce(self, names: Collection[str]) -> None:
        """Let the other executors of these tensors know that they have changed."""
        now = next(_clock)
        for tensor in self._tensors(names):
            _changed_at[tensor] = now
        self._note_copied(names)

    def catch_up(self) -> None:
        """Send what other executors have changed, and warn of changes on the host that the device will not see."""
        if due := [name for name, x in self.weights.items() if _changed_at.get(x.tensor, 0) > self._copied_at[name]]:
            self.send(due)
        versions = self._read_versions(self.weights)
        if edited := [name for name, version in versions.items() if version != self._versions[name]]:
            self._versions = versions
            logger.warning(
                f"{', '.join(edited[:4])}{' and more' * (len(edited) > 4)} changed on the host, but the device keeps "
                "its own copy. Call copyWeightsToDevice() to use the new values."
            )

    def _forget(self, names: Collection[str]) -> None:
        staleness.unmark(self._tensors(self.stale.intersection(names)))
        self.stale.difference_update(names)

    def _note_copied(self, names: Collection[str]) -> None:
        self._copied_at.update(dict.fromkeys(names, next(_clock)))
        self._versions.update(self._read_versions(names))

    def _read_versions(self, names: Collection[str]) -> dict[str, int]:
        with without_overrides():
            return {name: 0 if x.is_inference() else x._version for name, x in zip(names, self._tensors(names))}

    def _tensors(self, names: Iterable[str]) -> list[torch.Tensor]:
        return [self.weights[name].tensor for name in names]
