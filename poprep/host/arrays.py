"""Memory for the host's copies of variables.

Every rank has a host copy of the whole model, but it is used only when weights are sent or fetched. Past an allowance
these copies therefore live in temporary files, and the rank's own memory goes to its share of the state.
"""

from __future__ import annotations

import gc
import math
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from ipusim import spilling
from ipusim.arrays import owner_of
from ipusim.types import Shape

_ALLOWANCE = 64 << 20

_in_memory: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_since_collection = 0


def host_array(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return an array that is yet to be filled."""
    if _is_beyond_allowance(math.prod(shape) * dtype.itemsize):
        with suppress(OSError):  # If the disk is full, use memory.
            return spilling.empty_on_disk(shape, dtype, _folder())
    return _counted(np.empty(shape, dtype))


def host_copy(array: np.ndarray) -> np.ndarray:
    """Return a C-ordered copy."""
    if _is_beyond_allowance(array.nbytes):
        with suppress(OSError):
            return spilling.copy_to_disk(array, _folder())
    return _counted(np.array(array, order="C"))


def adopted(array: np.ndarray) -> np.ndarray:
    """Return an array that poprep made for itself, or a copy of it that takes no memory."""
    owner = owner_of(array)
    if not owner.flags.owndata or id(owner) in _in_memory or owner.nbytes < array.nbytes:
        return array
    if _is_beyond_allowance(array.nbytes):
        with suppress(OSError):
            return spilling.copy_to_disk(array, _folder())
    _counted(owner)
    return array


def collect_dropped_sessions(new_bytes: int) -> None:
    """Graphs hold their weights in reference cycles, and Python's collector counts objects, not bytes."""
    global _since_collection
    if _since_collection > _ALLOWANCE:
        gc.collect()
        _since_collection = 0
    _since_collection += new_bytes


def _is_beyond_allowance(size: int) -> bool:
    return size >= _ALLOWANCE // 64 and size + sum(x.nbytes for x in list(_in_memory.values())) > _ALLOWANCE


def _counted(array: np.ndarray) -> np.ndarray:
    if array.nbytes >= _ALLOWANCE // 64:
        _in_memory[id(array)] = array
    return array


def _folder() -> Path:
    return spilling.chosen_folder() or Path(tempfile.gettempdir())
