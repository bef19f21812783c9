"""The shapes and types of ops' results, as PyTorch works them out on fake tensors.

A model repeats the same few ops in every layer, and asking PyTorch takes longer than all else that recording does. So
its answers are kept.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from poptorch._torch_internals import FakeTensor, FakeTensorMode, fake_tensor, fake_view
from poptorch._trees import flat_tensors, map_flat

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Shapes:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, Any] = {}
        """Earlier results, which serve as patterns. None of them is ever handed out."""

    def result(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], targets: Sequence[torch.Tensor]) -> Any:
        """Return new fake tensors like those that the op would. If it writes to `targets`, return one of those."""
        if (key := _key(op, args, kwargs)) in self._known:
            return targets[0] if targets else map_flat(self._known[key], self._like)
        with self._mode:
            twins = map_flat((args, kwargs), lambda x: x if isinstance(x, FakeTensor) else self._like(x))
            result = op(*twins[0], **twins[1])
        # An `out=` argument may be resized, which a kept answer would not repeat.
        if key and (not targets or (isinstance(result, torch.Tensor) and targets[0] is args[0])):
            self._keep(key, result, self._like)
        return result

    def view(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Return the op's views of its first argument."""
        base = args[0]
        if not isinstance(base, FakeTensor) or base.is_complex() or not (key := _key(op, args, kwargs)):
            return op(*args, **kwargs)
        if key in self._known:  # The offset is that of the first base, so the two are subtracted.
            first, pattern = self._known[key]
            shift = base.storage_offset() - first
            return map_flat(pattern, lambda x: fake_view(base, x.shape, x.stride(), x.storage_offset() + shift))
        result = op(*args, **kwargs)
        if op.overloadpacket.__name__ != "as_strided" and all(
            x.dtype == base.dtype and not x.is_neg() for x in flat_tensors(result)
        ):
            pattern = map_flat(result, lambda x: fake_view(base, x.shape, x.stride(), x.storage_offset()))
            self._known[key] = base.storage_offset(), pattern
        return result

    def _keep(self, key: Hashable, result: Any, copy: Any) -> None:
        if all(x.layout == torch.strided and not (x.is_complex() or x.storage_offset()) for x in flat_tensors(result)):
            self._known[key] = map_flat(result, copy)

    def _like(self, x: torch.Tensor) -> torch.Tensor:
        return fake_tensor(self._mode, x.shape, x.dtype, x.stride())


def _key(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable | None:
    """Return all that the result's shape and type can depend on, or None if an argument is of an unknown kind."""
    key: list[Any] = [op, torch.get_default_dtype(), *kwargs]
    pending = [*args, *kwargs.values()]
    for x in pending:
        if isinstance(x, torch.Tensor) and x.layout == torch.strided:
            key += x.shape, x.stride(), x.dtype
        elif isinstance(x, tuple | list):
            key += list, len(x)
            pending += x
        elif type(x) in _PLAIN:
            key += type(x), x
        else:
            return None
    return tuple(key)
