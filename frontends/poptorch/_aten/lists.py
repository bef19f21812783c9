"""The `_foreach` ops, which apply one op to each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "maximum": lambda x, y: torch.maximum(x, y) if isinstance(y, Tensor) else x.clamp_min(y),
    "minimum": lambda x, y: torch.minimum(x, y) if isinstance(y, Tensor) else x.clamp_max(y),
    "norm": torch.linalg.vector_norm,
    "powsum": lambda x, order=2, dtype=None: x.to(dtype).abs().pow(order).sum(),
    "zero": torch.zeros_like,
}
"""What is done to each tensor, where that is not the ATen op of the same name."""


def for_each(op: Any, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    """Compute a `_foreach` op, one tensor at a time."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    in_place, name = name.endswith("_"), name.removesuffix("_")
    function = _FUNCTIONS.get(name) or getattr(torch.ops.aten, name)
    if name in ("addcdiv", "addcmul") and isinstance(args[-1], Tensor):  # The factors, as one vector.
        args = (*args[:-1], args[-1].unbind())
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    rows = zip(*(x if isinstance(x, list | tuple) else [x] * count for x in args))
    if not in_place:
        return [function(*row, **kwargs) for row in rows]
    for row in rows:
        row[0].copy_(function(*row, **kwargs))
    return None
