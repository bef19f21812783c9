"""Keeping a model's tensors and the device's variables equal.

The tensors are the owners. Each run writes what it has changed straight into their memory, so every way of reading the
model sees it. Before each run, what the host has changed is sent. An edit shows in a tensor's version counter, or, if
the program could have reached its memory in another way, in its checksum.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from poprep.host.arrays import host_copy
from poprep.session import SessionCore
from poprep.session.weights import retrieved_shape
from poptorch._executing import watching
from poptorch._tensors import contents_checksum, narrow_dtype, overlapping, to_array, to_tensor
from poptorch._torch_internals import has_aliases, without_overrides
from poptorch._weights import Weights, host_view


@dataclass(eq=False)
class _Link:
    """A tensor as it was when it last equalled its variable."""

    tensor: torch.Tensor
    memory: tuple[Any, ...]
    version: int
    checksum: int | None = None
    """None while the tensor is watched, and nobody else holds its memory."""


class Mirror:
    """One executor's weights. The variables are in `core`, and move when the executor goes on with another program."""

    def __init__(self, on_first_read: Callable[[], Any]) -> None:
        """`on_first_read` is a method, which is called when the model is first used after a step."""
        self.core: SessionCore | None = None
        self.has_unread_steps = False
        """The device has changed the weights since the model was last used."""
        self.can_undo = False
        """Nothing has used the model since its weights were last sent, so the values from then are all it has seen."""
        self._links: dict[str, _Link] = {}
        self._on_first_read = weakref.WeakMethod(on_first_read)
        self._watcher = watching.Watcher(self._used)
        self._is_watching = False

    def move_to(self, core: SessionCore) -> None:
        """Let another program's variables stand for the weights. Each replica's own statistics go with them."""
        if self.core and self.core is not core:
            old, new = self.core.program.variables, core.program.variables
            held = [name for name in self._links if name in self.core.weights.sent]
            if self.core.engine.store.is_intact:
                core.weights.take_from(self.core.weights, [name for name in held if old[name] == new.get(name)])
            self.core.weights.drop(held)
        self.core = core

    def edited(self, weights: Weights) -> list[str]:
        """Return the weights whose value the device lacks."""
        assert self.core
        sent = self.core.weights.sent
        with without_overrides():
            return [name for name, x in weights.items() if name not in sent or self._is_edited(name, x.tensor)]

    def is_sent(self, name: str, tensor: torch.Tensor) -> bool:
        """Tell whether the device holds some value of this very tensor."""
        return bool(self.core and name in self.core.weights.sent and self._links[name].tensor is tensor)

    def send(self, weights: Weights, names: Collection[str]) -> None:
        """Give the device these tensors' present values, and watch all of them for the next edit."""
        assert self.core
        if names:
            self.can_undo = len(names) == len(weights)
            for name in [*names, *self._links.keys() - weights.keys()]:
                if link := self._links.pop(name, None):
                    watching.unwatch(link.tensor, self._watcher)
            variables = self.core.program.variables
            self.core.weights.store(
                {name: host_copy(host_view(weights[name].tensor, variables[name])) for name in names}
            )
            self.core.weights_from_host(names)
        with without_overrides():
            unwatched = () if self._is_watching else self._links
            for name in [*names, *(name for name in unwatched if not self._is_edited(name, self._links[name].tensor))]:
                self._note(name, weights[name].tensor if name in names else self._links[name].tensor)
        self._is_watching = True

    def write_back(self, weights: Weights, names: Collection[str], rebound: Collection[str] = ()) -> None:
        """Fill these tensors with the device's values. Each of the `rebound` is replaced by a new one instead."""
        assert self.core
        variables, targets, apart = self.core.program.variables, {}, []
        with without_overrides():
            tensors = {name: weights[name].tensor for name in names}
            tied = overlapping({name: x for name, x in tensors.items() if self._links[name].checksum is not None})
            for name, x in tensors.items():
                shape = retrieved_shape(variables[name])
                shape = (1, *shape) if x.shape == (1, *shape) else shape  # The axis of a weight's only group.
                fits = x.shape == shape and x.is_contiguous() and narrow_dtype(x.dtype) == x.dtype
                if fits and name not in rebound and name not in tied:
                    targets[name] = to_array(x, name)
                else:
                    targets[name] = np.empty(shape, variables[name].type.dtype)
                    apart.append(name)
            self.core.weights.read_into(targets)
            values = {name: to_tensor(targets[name]).to(tensors[name].dtype) for name in apart}
            del targets
            changes = {name: values[name] - tensors[name].detach() for name in tied}
            for name, value in values.items():
                if name in rebound and (place := weights[name].place):
                    place.set(value)
                    weights[name].tensor = tensors[name] = value
                else:
                    _fill(tensors[name], value, changes.get(name))
            values.clear()
            torch.autograd.graph.increment_version([x for x in tensors.values() if not x.is_inference()])
            for name in names:
                if name in tied:  # It now holds the others' updates too, which the device has yet to get.
                    self._links[name].memory = ()
                else:
                    self._note(name, tensors[name])
        self.has_unread_steps |= bool(names)

    def expose(self) -> None:
        """Let the program do with the tensors whatever it likes, until the next run."""
        self.has_unread_steps = self.can_undo = self._is_watching = False
        with without_overrides():
            for link in self._links.values():
                watching.unwatch(link.tensor, self._watcher)
                if link.checksum is None and link.version == _version(link.tensor):
                    link.checksum = contents_checksum(link.tensor)

    def _used(self) -> None:
        if self.has_unread_steps and (method := self._on_first_read()):
            method()
        self.expose()

    def _note(self, name: str, tensor: torch.Tensor) -> None:
        if (old := self._links.get(name)) and old.tensor is not tensor:
            watching.unwatch(old.tensor, self._watcher)
        is_open = tensor.is_inference() or has_aliases(tensor)
        self._links[name] = _Link(
            tensor, _memory(tensor), _version(tensor), contents_checksum(tensor) if is_open else None
        )
        self.can_undo &= not is_open
        watching.watch(tensor, self._watcher)

    def _is_edited(self, name: str, tensor: torch.Tensor) -> bool:
        link = self._links.get(name)
        if link is None or link.tensor is not tensor or link.memory != _memory(tensor):
            return True
        return link.version != _version(tensor) if link.checksum is None else link.checksum != contents_checksum(tensor)


def _fill(tensor: torch.Tensor, value: torch.Tensor, change: torch.Tensor | None) -> None:
    """Tensors that share memory each add their own `change` to it, as an optimizer on the CPU would."""
    with torch.inference_mode(tensor.is_inference()):
        if tensor.shape != value.shape:
            tensor.data = value
        elif change is None:
            tensor.detach().copy_(value)
        else:
            tensor.detach().add_(change)


def _memory(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
