"""What optimizer state means must survive `dict(read_checkpoint(path))` and the user's edits to that dict.

An edit changes a tensor's value or its name, and seldom both. So the name and the array each remember the listing.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from poprep.checkpoints.source import Listed

_by_array: dict[int, Listed] = {}


class _Name(str):
    listed: Listed

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def marked_name(name: str, listed: Listed) -> str:
    """Return an equal name, by which `origin_of` finds `listed`."""
    marked = _Name(name)
    marked.listed = listed
    return marked


def mark_array(array: np.ndarray, listed: Listed) -> None:
    """Let `origin_of` find `listed` by this very array, for as long as that lives."""
    _by_array[id(array)] = listed
    weakref.finalize(array, _by_array.pop, id(array), None)


def origin_of(name: str, array: np.ndarray) -> Listed | None:
    """Return how a file listed this tensor, if the array or the name was marked."""
    return _by_array.get(id(array)) or (name.listed if isinstance(name, _Name) else None)
