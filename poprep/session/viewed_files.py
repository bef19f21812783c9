"""Noticing that a file has changed from which the device reads a variable without a copy of its own."""

from __future__ import annotations

import os

import numpy as np

from ipusim.errors import popart_runtime_error

_LONGEST_HEADER = 4096


class ViewedFile:
    """Reading a map beyond the end of its file would kill the process, and new contents would be new weights."""

    def __init__(self, name: str, array: np.memmap, has_other_writers: bool) -> None:
        """With `has_other_writers`, other ranks store their weights in the file, so its time says nothing."""
        self._name, self._path, self._status = name, array.filename, _status(array.filename)
        is_whole = bool(self._status and self._status.st_size <= array.nbytes + _LONGEST_HEADER)
        self._checks_time = is_whole and not (has_other_writers and array.flags.writeable)

    def check(self) -> None:
        """Raise if the file is not as it was. One that was replaced or deleted lives on in the map."""
        was, now = self._status, _status(self._path)
        if not (was and now and os.path.samestat(was, now)):
            return
        if now.st_size < was.st_size or (self._checks_time and now.st_mtime_ns != was.st_mtime_ns):
            raise popart_runtime_error(
                f"'{self._path}' has changed since the device was given the variable '{self._name}', which it reads "
                "from there. Call weights_from_host() to use the new values. To keep the old ones, give the variable "
                "a copy, or write the new file under another name and rename it."
            )


def _status(path: str | None) -> os.stat_result | None:
    try:
        return os.stat(path) if path else None
    except OSError:
        return None
