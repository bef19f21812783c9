"""Which weights an optimizer has updated on the CPU.

As on an IPU, an inference executor does not follow such steps until `copyWeightsToDevice`: programs compare the model
from before them with the trained one.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from poptorch._torch_internals import without_overrides


class HostSteps:
    """Listens to every optimizer of the process, for as long as it lives."""

    def __init__(self) -> None:
        self._versions = versions = WeakIdKeyDictionary()

        def note(optimizer: Any, args: Any, kwargs: Any) -> None:
            with without_overrides():
                stepped = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
                versions.update({x: x._version for x in stepped})

        weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def made_last_edit(self, tensor: torch.Tensor) -> bool:
        with without_overrides():
            return tensor in self._versions and self._versions[tensor] == tensor._version

    def forget(self) -> None:
        """The device has been given every weight."""
        self._versions.clear()
