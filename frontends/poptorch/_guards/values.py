"""Fingerprints: what a Python value is now, in a form that later changes to the value leave alone."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from poprep.job.agreement import checksum
from poptorch._tensors import contents_checksum

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, np.generic, torch.dtype, torch.device)
"""Values that never change, and that their `repr` describes."""
MUTABLE = (list, dict, set, deque)

Names = Mapping[int, str]
"""The names of a model's weights, by their tensors' ids. Their values are sent, so only the name counts."""


class Same:
    """Equal for one object, or for two that call themselves equal. It keeps the object alive, and so its id."""

    __slots__ = ("by_identity", "value")

    def __init__(self, value: Any, by_identity: bool = False) -> None:
        self.value, self.by_identity = value, by_identity

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same):
            return False
        a, b = self.value, other.value
        return a is b or (not self.by_identity and type(a) is type(b) and (a == b) is True)


def fingerprint(
    value: Any, names: Names, visit: Callable[[Any], Any] = lambda value: None, above: tuple[int, ...] = ()
) -> Any:
    """Follow containers, and stop at other objects. `visit` sees all but plain values, and adds to the result."""
    if isinstance(value, PLAIN):
        return repr(value)
    if id(value) in names:
        return ["weight", names[id(value)]]
    if id(value) in above:
        return ["cycle", above.index(id(value))]
    extra = visit(value)
    if isinstance(value, torch.Tensor):
        contents = contents_checksum(value)
        return Same(value, True) if contents is None else ["tensor", str(value.dtype), list(value.shape), contents]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ["array", str(value.dtype), list(value.shape), checksum(value)]
    if isinstance(value, (*MUTABLE, tuple, frozenset)):
        items = [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
        return [type(value).__name__, extra, *(fingerprint(x, names, visit, (*above, id(value))) for x in items)]
    return Same(value) if extra is None else extra


def argument_fingerprint(value: Any, names: Names) -> Any:
    """Like `fingerprint`. Callers often make an argument anew for each call, so an object counts by its attributes."""
    seen: set[int] = set()

    def inside(x: Any) -> Any:
        if id(x) in seen or isinstance(x, (*MUTABLE, torch.Tensor, torch.nn.Module, type, types.ModuleType)):
            return None
        seen.add(id(x))
        if isinstance(x, types.FunctionType):
            cells = [getattr(cell, "cell_contents", None) for cell in x.__closure__ or ()]
            return [Same(x.__code__), fingerprint([cells, x.__defaults__], names, inside)]
        has_attributes = hasattr(x, "__dict__") and not callable(x)
        return [Same(type(x)), fingerprint(vars(x), names, inside)] if has_attributes else None

    return fingerprint(value, names, inside)
