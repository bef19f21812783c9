"""Arrays whose memory is a file on a local disk, so that the kernel can page them out.

The files have no name, so nothing is left behind when the process ends, however it ends. One file holds many arrays,
because every memory map keeps a file descriptor open.
"""

from __future__ import annotations

import math
import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ipusim.arrays import owner_of
from ipusim.errors import popart_exception
from ipusim.types import Shape

FOLDER_VARIABLE = "POPREP_REMOTE_FOLDER"
FEWEST_BYTES = 1 << 16
"""A smaller array is not worth a place in a file."""

_FILE_BYTES = 1 << 30
_places: dict[int, tuple[mmap.mmap, int, int]] = {}
"""By the id of an array on disk, its map and its range in that."""


def chosen_folder() -> Path | None:
    """Return the folder that the environment names, if it names one."""
    if not (text := os.environ.get(FOLDER_VARIABLE, "").strip()):
        return None
    try:
        (folder := Path(text).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise popart_exception(
            f"{FOLDER_VARIABLE} is {text!r}, which cannot be made a folder: {error.strerror}. Name a folder on a "
            "local disk, or unset it."
        ) from None
    return folder


def empty_on_disk(shape: Shape, dtype: np.dtype, folder: Path) -> np.ndarray:
    """Return an array of zeros in a file of `folder`. Raises `OSError` if the disk has no room for it."""
    return _shelf(folder, os.getpid()).add(math.prod(shape) * dtype.itemsize, None).view(dtype).reshape(shape)


def copy_to_disk(array: np.ndarray, folder: Path) -> np.ndarray:
    """Like `empty_on_disk`, with the values of `array`."""
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _shelf(folder, os.getpid()).add(array.nbytes, contents).view(array.dtype).reshape(array.shape)


def page_out(array: np.ndarray) -> None:
    """Stop counting an array in the process's resident memory, if it is one of those on disk. Its values stay."""
    if place := _places.get(id(owner_of(array))):
        place[0].madvise(mmap.MADV_DONTNEED, *place[1:])


class _Shelf:
    """Hands out consecutive ranges of a sparse file. A range goes back to the disk when its last view is dropped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._descriptor = self._used = self._size = 0

    def add(self, size: int, contents: np.ndarray | None) -> np.ndarray:
        length = size + -size % mmap.PAGESIZE
        with self._lock:
            if self._used + length > self._size:
                self._start_file(max(length, _FILE_BYTES))
            start, self._used = self._used, self._used + length
            array = np.frombuffer(self._map, np.uint8, size, start)
            _places[id(array)] = self._map, start, length
            weakref.finalize(array, _give_back, id(array), os.getpid()).atexit = False
            # The space is claimed here, since a write through the map to a full disk would kill the process.
            done = 0
            while done < size:
                count = min(1 << 24, size - done)
                part = bytes(count) if contents is None else contents[done : done + count].data
                done += os.pwrite(self._descriptor, part, start + done)
        return array

    def _start_file(self, size: int) -> None:
        with tempfile.TemporaryFile(prefix="poprep-", dir=self._folder) as file:
            file.truncate(size)
            self._map = mmap.mmap(file.fileno(), size)
            if self._size:
                os.close(self._descriptor)
            self._descriptor, self._used, self._size = os.dup(file.fileno()), 0, size


@cache
def _shelf(folder: Path, pid: int) -> _Shelf:
    """One for each process, since a forked child shares its parent's files."""
    return _Shelf(folder)


def _give_back(key: int, pid: int) -> None:
    memory, start, length = _places.pop(key)
    if pid == os.getpid() and hasattr(mmap, "MADV_REMOVE"):
        with suppress(OSError):  # Without holes, the space comes back when the whole file has been dropped.
            memory.madvise(mmap.MADV_REMOVE, start, length)
