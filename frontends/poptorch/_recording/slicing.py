"""Slices such as `x[i : i + 4]`, whose place only the device knows, but whose length is fixed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from ipusim.graph import Tensor
from ipusim.ops.creation import Full
from poptorch._recording.recorder import Recorder

Terms = dict[Any, float]
"""A weighted sum of the Graph's tensors, with the key None for its constant part."""

_SIGNS = {"Add": (1, 1), "Sub": (1, -1), "Neg": (-1,), "Identity": (1,), "Reshape": (1,), "Detach": (1,)}


def positions(start: Any, size: int, step: int, length: int, may_end_at_0: bool = False) -> torch.Tensor:
    """Return a slice's indices. Where PyTorch would cut the slice short, one is out of range, and so raises.

    A negative start counts from the end. In Python `x[-2:0]` is empty, whereas `narrow` gives the last two entries.
    """
    start = torch.as_tensor(start).reshape(1).long()
    from_end = (start >= -length) & (start + size < int(may_end_at_0))
    return torch.where(from_end, start + length, start) + torch.arange(0, size, step)


def without_dynamic_slices(recorder: Recorder, x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """Take those slices of `x[key]` first, and return the result with what remains of the key."""
    items = list(key) if isinstance(key, tuple) else [key]
    sizes = [_size(recorder, item) for item in items]
    if not any(size is not None for size in sizes):
        return x, key
    widths, axis = [_axes_taken(item) for item in items], 0
    for index, (item, size) in enumerate(zip(items, sizes)):
        if size is not None:
            x = x.index_select(axis, positions(item.start, max(size, 0), item.step or 1, x.shape[axis]))
            items[index] = slice(None)
        axis += x.dim() - sum(widths) if item is Ellipsis else widths[index]
    return x, tuple(items)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, torch.Tensor) and item.dtype == torch.bool else 1


def _size(recorder: Recorder, item: Any) -> int | None:
    """Return the length of a slice whose bounds are tensors on the device, if they differ by a constant."""
    bounds = (item.start, item.stop) if isinstance(item, slice) else (None,)
    if not all(isinstance(x, torch.Tensor) and not recorder.is_constant(x) for x in bounds):
        return None
    terms: Terms = defaultdict(float)
    for bound, sign in zip(bounds, (-1, 1)):
        _add_terms(terms, recorder.value(bound), sign)
    size = terms.pop(None, 0)
    return None if any(terms.values()) else int(size)


def _add_terms(terms: Terms, x: Any, weight: float) -> None:
    name, inputs = (x.producer.op.name, x.producer.inputs) if x.producer else ("", [])
    if (number := _number(x)) is not None:
        terms[None] += weight * number
    elif name in _SIGNS or (name == "Cast" and inputs[0].dtype.kind == x.dtype.kind):
        for part, sign in zip(inputs, _SIGNS.get(name, (1,))):
            _add_terms(terms, part, weight * sign)
    elif name == "Mul" and (factors := [(a, _number(b)) for a, b in (inputs, inputs[::-1]) if _number(b) is not None]):
        _add_terms(terms, factors[0][0], weight * (factors[0][1] or 0))
    elif name == "Cast":  # Two casts of one tensor are equal.
        terms[inputs[0], x.dtype] += weight
    else:
        terms[x] += weight


def _number(x: Tensor) -> float | None:
    return x.producer.op.value if x.producer and isinstance(x.producer.op, Full) else None
