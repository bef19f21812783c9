"""Noticing the first use of a tensor whose newest value is on a device.

While that lasts, the tensor's class is a subclass that PyTorch tells of every use. At all other times a model holds
plain tensors, so it copies and pickles as if it had never been wrapped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch

from poptorch._torch_internals import without_overrides

_FETCH = "_poptorch_fetch"
_WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in str.split("device dtype grad is_leaf layout ndim requires_grad")),
    *(getattr(torch.Tensor, name) for name in str.split("__hash__ dim element_size is_floating_point")),
}
"""These say nothing of a tensor's values, and training loops use them at every step."""


def mark(tensors: Iterable[torch.Tensor], fetch: Callable[[], Any]) -> None:
    """Call `fetch` before the next use of any of these tensors. It must `unmark` them."""
    for tensor in tensors:
        if _FETCH not in vars(tensor):
            tensor.__class__ = _watched(tensor.__class__)
        vars(tensor)[_FETCH] = fetch


def unmark(tensors: Iterable[torch.Tensor]) -> None:
    """Make the tensors plain again."""
    for tensor in tensors:
        if vars(tensor).pop(_FETCH, None):
            tensor.__class__ = type(tensor).__bases__[-1]


def refresh(tensors: Iterable[torch.Tensor]) -> None:
    """Fetch those of the tensors that are stale."""
    for tensor in tensors:
        if fetch := vars(tensor).get(_FETCH):
            fetch()


class _Watched:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WITHOUT_VALUES and (stale := list(_watched_in([args, kwargs]))):
            refresh(stale)
            return func(*args, **kwargs)
        with without_overrides():
            return func(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        refresh([self])
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: Any) -> Any:
        refresh([self])
        return self.__deepcopy__(memo)


@cache
def _watched(kind: type) -> type:
    return type(kind.__name__, (_Watched, kind), {})


def _watched_in(x: Any) -> Iterator[Any]:
    if isinstance(x, _Watched):
        yield x
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from _watched_in(item)
