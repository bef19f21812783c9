"""Functions that are called around every compilation."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.hooks import RemovableHandle

Hook = Callable[[], object]

_before: OrderedDict[int, Hook] = OrderedDict()
_after: OrderedDict[int, Hook] = OrderedDict()


def registerPreCompileHook(hook: Hook) -> RemovableHandle:
    """Call `hook()` before each compilation, until the handle's `remove` is called."""
    return _register(_before, hook)


def registerPostCompileHook(hook: Hook) -> RemovableHandle:
    """Call `hook()` after each compilation, until the handle's `remove` is called."""
    return _register(_after, hook)


@contextmanager
def compiling() -> Iterator[None]:
    """Call the hooks around the block."""
    for hook in list(_before.values()):
        hook()
    yield
    for hook in list(_after.values()):
        hook()


def _register(hooks: OrderedDict[int, Hook], hook: Hook) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"A compile hook must be callable, but is {hook!r}.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
