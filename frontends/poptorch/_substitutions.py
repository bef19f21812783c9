"""How poptorch_geometric replaces some of PyTorch Geometric's functions while a model is recorded."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.utils.data

_managers: list[type] = []


class _OverwriteContextManager:
    @staticmethod
    def registerSubsitutionManager(manager: type) -> None:
        """Each recording makes an instance of the class, and calls its `replace` before and its `restore` after."""
        if manager not in _managers:
            _managers.append(manager)
        # poptorch_geometric calls this when it is imported. Its samplers pass an argument that PyTorch has dropped.
        torch.utils.data.Sampler.__init__ = lambda self, data_source=None: None


@contextmanager
def substituted() -> Iterator[None]:
    """Let the registered managers' replacements hold inside the block."""
    with ExitStack() as stack:
        for manager in (kind() for kind in _managers):
            manager.replace()
            stack.callback(manager.restore)
        yield


def keep_loaded(name: str) -> None:
    """poptorch_geometric gets a module from its loader, which would run it again and so make its classes anew."""
    module: Any = sys.modules[name]
    module.__spec__.loader.load_module = lambda fullname=None: module
