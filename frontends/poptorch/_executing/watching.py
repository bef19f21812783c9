"""Noticing the first use of a tensor, which may be an edit that PyTorch's version counter misses, as through `.data`.

Until then, the tensor's class is a subclass that PyTorch tells of every use. At all other times a model holds plain
tensors, so it copies and pickles as if it had never been wrapped.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from poptorch._torch_internals import without_overrides
from poptorch._trees import flat_tensors

Watcher = weakref.WeakMethod

_WATCHERS = "_poptorch_watchers"
_WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in str.split("device dtype grad is_leaf layout ndim requires_grad")),
    *(getattr(torch.Tensor, name) for name in str.split("__hash__ dim element_size is_floating_point numel size")),
    torch.Tensor.shape.__get__,
}
"""These say nothing of a tensor's values, and training loops use them at every step."""


def watch(tensor: torch.Tensor, watcher: Watcher) -> None:
    """Call the watcher's method before the next use of the tensor."""
    if _WATCHERS not in vars(tensor):
        tensor.__class__ = _watched(tensor.__class__)
    vars(tensor).setdefault(_WATCHERS, {})[id(watcher)] = watcher


def unwatch(tensor: torch.Tensor, watcher: Watcher) -> None:
    """Undo `watch`."""
    if (watchers := vars(tensor).get(_WATCHERS)) and watchers.pop(id(watcher), None) and not watchers:
        del vars(tensor)[_WATCHERS]
        tensor.__class__ = type(tensor).__bases__[-1]


def use(tensors: Iterable[torch.Tensor]) -> None:
    """Tell the tensors' watchers that they are being used, which makes them plain again."""
    for tensor in tensors:
        for watcher in list(vars(tensor).get(_WATCHERS, {}).values()):
            if method := watcher():
                method()
            unwatch(tensor, watcher)


class _Watched:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watched = [x for x in flat_tensors([args, kwargs]) if isinstance(x, _Watched)]
        if watched and func not in _WITHOUT_VALUES:
            use(watched)
            return func(*args, **kwargs)
        with without_overrides():
            return func(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        use([self])
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: Any) -> Any:
        use([self])
        return self.__deepcopy__(memo)


@cache
def _watched(kind: type) -> type:
    return type(kind.__name__, (_Watched, kind), {})
