"""Marking the blocks of a model, which an execution strategy then places."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from poptorch._options.store import count
from poptorch._recording.recorder import active
from poptorch.poptorch_core import Error

M = TypeVar("M", bound=torch.nn.Module)


class Block(torch.nn.Module):
    """A context whose ops form one block: `with poptorch.Block("encoder", ipu_id=1): ...`.

    A strategy knows the block by `user_id`. Blocks without one are "0", "1" and so on, in the order in which they run.
    """

    def __init__(self, user_id: Any = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, _checked(ipu_id)

    def __enter__(self) -> None:
        if recorder := active.get():
            recorder.placer.begin(self._user_id, self._ipu_id, until_end=True)

    def __exit__(self, type: Any, value: Any, traceback: Any, /) -> None:
        if recorder := active.get():
            recorder.placer.end()

    @staticmethod
    def start(user_id: Any = None, ipu_id: int | None = None) -> None:
        """Begin a block that lasts until the next one."""
        if recorder := active.get():
            recorder.placer.begin(user_id, _checked(ipu_id))

    @staticmethod
    def useAutoId() -> None:
        """Number unnamed blocks from "0" again."""
        if recorder := active.get():
            recorder.placer.restart_ids()


@dataclass(frozen=True)
class _BeginBlock:
    """A forward pre-hook that can be pickled."""

    user_id: Any
    ipu_id: int | None

    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        Block.start(self.user_id, self.ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self.user_id}, ipu_id={self.ipu_id})"


def BeginBlock(layer_to_call: M, user_id: Any = None, ipu_id: int | None = None) -> M:
    """Make a block begin whenever this module is called, and last until the next block. Return the module itself."""
    if not isinstance(layer_to_call, torch.nn.Module):
        raise Error(
            f"module is not an instance of torch.nn.Module, but {layer_to_call!r}. Use BlockFunction for a function."
        )
    if _marks(layer_to_call):
        raise Error("module has already been assigned to a block. Call poptorch.removeBlocks on it first.")
    layer_to_call.register_forward_pre_hook(_BeginBlock(user_id, _checked(ipu_id)))
    return layer_to_call


def BlockFunction(user_id: Any = None, ipu_id: int | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that runs a function inside a Block."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    """Undo BeginBlock on the module and on all its submodules."""
    for part in module.modules():
        for key in _marks(part):
            del part._forward_pre_hooks[key]


def module_repr(m: torch.nn.Module) -> str:
    """Return the module's `repr`, with each BeginBlock shown."""
    shown = object.__new__(type(m))
    children = {name: None if child is None else _Text(module_repr(child)) for name, child in m._modules.items()}
    vars(shown).update(vars(m), _modules=children)
    return "".join(f"{mark} " for mark in _marks(m).values()) + repr(shown)


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _marks(module: torch.nn.Module) -> dict[int, _BeginBlock]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BeginBlock)}


def _checked(ipu_id: int | None) -> int | None:
    return None if ipu_id is None else count(ipu_id, "ipu_id", 0)
