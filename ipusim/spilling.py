"""Arrays whose memory is a file on a local disk, so that the kernel can page them out.

The files have no name, so nothing is left behind when the process ends, however it ends. One file holds many arrays,
because every memory map keeps a file descriptor open. A forked child would share such a map with its parent, so a fork
first makes the maps private: from then on the files never change, and what either process writes is its own.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from ipusim.arrays import owner_of
from ipusim.errors import popart_exception
from ipusim.types import Shape
from poprep_collectives.settings import REMOTE_FOLDER

FEWEST_BYTES = 1 << 16
"""A smaller array is not worth a place in a file."""

_FILE_BYTES = 1 << 30
_MAP_FIXED = 0x10
_places: dict[int, tuple[_File, int, int]] = {}
"""By the id of an array on disk, its file and its range in that."""
_open_files: dict[Path, _File] = {}
"""For each folder, the file that takes the next array."""
_lock = threading.RLock()


def chosen_folder() -> Path | None:
    """Return the folder that the environment names, if it names one."""
    if not (text := REMOTE_FOLDER.text):
        return None
    try:
        (folder := Path(text).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise popart_exception(
            f"{REMOTE_FOLDER.name} is {text!r}, which cannot be made a folder: {error.strerror}. Name a folder on a "
            "local disk, or unset it."
        ) from None
    return folder


def empty_on_disk(shape: Shape, dtype: np.dtype, folder: Path) -> np.ndarray:
    """Return an array of zeros in a file of `folder`. Raises `OSError` if the disk has no room for it."""
    return _add(folder, math.prod(shape) * dtype.itemsize, None).view(dtype).reshape(shape)


def copy_to_disk(array: np.ndarray, folder: Path) -> np.ndarray:
    """Like `empty_on_disk`, with the values of `array`."""
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _add(folder, array.nbytes, contents).view(array.dtype).reshape(array.shape)


def page_out(array: np.ndarray) -> None:
    """Stop counting an array in the process's resident memory, if it is one of those on disk. Its values stay."""
    with _lock:
        if (place := _places.get(id(owner_of(array)))) and place[0].is_shared:
            place[0].map.madvise(mmap.MADV_DONTNEED, *place[1:])


class _File:
    """A sparse file, of which the first `used` bytes have been handed out."""

    def __init__(self, folder: Path, size: int) -> None:
        with tempfile.TemporaryFile(prefix="poprep-", dir=folder) as file:
            file.truncate(size)
            self.map, self.descriptor = mmap.mmap(file.fileno(), size), os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.used, self.is_shared = 0, True

    def make_private(self) -> None:
        """Map the same bytes at the same address again, as copy-on-write."""
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
        address, access = np.frombuffer(self.map, np.uint8).ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
        if remap(address, self.used, access, mmap.MAP_PRIVATE | _MAP_FIXED, self.descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), "Cannot give a forked process its own copy of poprep's large arrays.")
        self.is_shared = False


def _add(folder: Path, size: int, contents: np.ndarray | None) -> np.ndarray:
    """Hand out the next range of a file. It goes back to the disk when its last view is dropped."""
    length = size + -size % mmap.PAGESIZE
    with _lock:
        file = _open_files.get(folder)
        if file is None or file.used + length > len(file.map):
            file = _open_files[folder] = _File(folder, max(length, _FILE_BYTES))
        start, file.used = file.used, file.used + length
        array = np.frombuffer(file.map, np.uint8, size, start)
        _places[id(array)] = file, start, length
        weakref.finalize(array, _give_back, id(array)).atexit = False
        # The space is claimed here, since a write through the map to a full disk would kill the process.
        done = 0
        while done < size:
            count = min(1 << 24, size - done)
            part = bytes(count) if contents is None else contents[done : done + count].data
            done += os.pwrite(file.descriptor, part, start + done)
    return array


def _give_back(key: int) -> None:
    with _lock, suppress(OSError):  # Without holes, the space comes back when the whole file has been dropped.
        file, start, length = _places.pop(key)
        makes_hole = file.is_shared and hasattr(mmap, "MADV_REMOVE")
        file.map.madvise(mmap.MADV_REMOVE if makes_hole else mmap.MADV_DONTNEED, start, length)


def _before_fork() -> None:
    _lock.acquire()
    _open_files.clear()
    for file in {file for file, _, _ in list(_places.values()) if file.is_shared and file.used}:
        file.make_private()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
