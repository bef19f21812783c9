"""Writing a container: HDF5 reserves each array's room, which is then filled piece by piece."""

from __future__ import annotations

import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ipusim.errors import popart_exception
from ipusim.types import Shape
from poprep.files.atomic import FileName, replacing, writable_path
from poprep.files.container.checksums import joined_crc32
from poprep.files.container.layout import MANIFEST, VERSIONS, Kind, Stored, bytes_of, in_hdf5
from poprep.files.container.pieces import LONGEST_CALL, on_threads, piece_length
from poprep.files.container.reader import Container, ForeignFileError
from poprep.files.dtypes import dtype_name, named_dtype
from poprep.files.formats import format_in, other_format_error
from poprep.version import POPREP_VERSION

_LIBVER = ("v110", "v110")  # Earlier layouts have no checksums on HDF5's own structures.

Stretch = tuple[int, int, int]
"""Bytes of an array that have been written: the index of the first, their CRC-32, and their number."""


def write_piece(descriptor: int, offset: int, start: int, piece: np.ndarray) -> Stretch:
    """Write elements, from the flat index `start` on, of the array that begins at the byte `offset` of an open file."""
    data, first, done = bytes_of(np.asarray(piece, order="C")), start * piece.dtype.itemsize, 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done : done + LONGEST_CALL].data, offset + first + done)
    return first, zlib.crc32(data.data), len(data)


class Reserved:
    """Room for one array in a file. Its pieces may be written in any order, and from any thread."""

    def __init__(self, stored: Stored, sink: _Sink) -> None:
        self.stored, self._sink = stored, sink
        self.written: list[Stretch] = []

    def write(self, start: int, piece: np.ndarray) -> None:
        """Write the elements of `piece` from the flat index `start` on."""
        piece = np.asarray(piece, self.stored.dtype)
        self.written.append(write_piece(self._sink.fileno(), self.stored.offset, start, piece))

    def listing(self) -> dict[str, Any]:
        """Return the array's entry in the manifest, once every element has been written."""
        stored, pieces = self.stored, sorted(self.written)
        ends = [0, *(first + size for first, _, size in pieces)]
        assert ends == [*(first for first, _, _ in pieces), stored.nbytes], "The pieces must cover the array once."
        crc32 = joined_crc32((crc32, size) for _, crc32, size in pieces)
        return {"dtype": dtype_name(stored.dtype), "shape": list(stored.shape), "crc32": crc32}


class Writer:
    """A file that `writing` has opened."""

    def __init__(self, file: h5py.File, sink: _Sink) -> None:
        self._file, self._sink = file, sink
        self.partial_file = os.fsdecode(sink.name)
        self.reserved: dict[str, Reserved] = {}
        self.contents: dict[str, Any] = {}
        """What the manifest says besides, as JSON."""

    def reserve(self, path: str, shape: Shape, dtype: np.dtype) -> Reserved:
        """Make room for an array at `path`. It must be filled before the file is closed."""
        dtype = named_dtype(dtype_name(dtype))  # In the native byte order.
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        settings.set_obj_track_times(False)
        links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        links.set_create_intermediate_group(True)
        lengths, element = in_hdf5(shape, dtype)
        # `create_dataset` would ignore the settings for a scalar.
        type, space = h5py.h5t.py_create(element, logical=True), h5py.h5s.create_simple(lengths)
        dataset = h5py.h5d.create(self._file.id, path.encode(), type, space, dcpl=settings, lcpl=links)
        self._sink.check()
        self.reserved[path] = Reserved(Stored(shape, dtype, offset=dataset.get_offset() or 0), self._sink)
        return self.reserved[path]

    def add(self, path: str, array: np.ndarray) -> str:
        """Write an array at `path`, and return that."""
        room, flat, step = self.reserve(path, array.shape, array.dtype), np.ravel(array), piece_length(array.dtype)
        on_threads(lambda start: room.write(start, flat[start : start + step]), range(0, flat.size, step))
        return path

    def add_json(self, path: str, value: Any) -> str:
        """Write `value` as the bytes of JSON text at `path`, and return that."""
        return self.add(path, _as_json(value))


@contextmanager
def writing(path: FileName, kind: Kind) -> Iterator[Writer]:
    """Open a file to write. It appears, whole, when the block ends. Missing folders are made."""
    check_replaceable(writable_path(path), kind)
    with replacing(path, make_folders=True) as temporary, _Sink(temporary, "w+") as sink:
        with h5py.File(sink, "w", libver=_LIBVER) as file:
            file.create_group("variables")
            writer = Writer(file, sink)
            yield writer
            header = {"kind": kind, "version": VERSIONS[kind], "writer": f"poprep {POPREP_VERSION}"}
            datasets = {name: room.listing() for name, room in writer.reserved.items()}
            manifest = _as_json(header | writer.contents | {"datasets": datasets})
            file.create_dataset(MANIFEST, data=manifest).attrs["crc32"] = np.uint32(zlib.crc32(manifest.data))
        sink.check()


def check_replaceable(path: Path, kind: Kind) -> None:
    """Refuse to replace a sound file of another format or kind, unless its name says that it is of this one."""
    if kind == "executable" and path.suffix == ".popef":
        return
    try:
        if (found := format_in(path)) == "HDF5":
            with Container(path) as container:
                found = container.manifest["kind"]
    except ForeignFileError:
        found = "HDF5"
    except (OSError, popart_exception):  # It is absent, damaged, or of a later version.
        return
    if found not in (None, kind):
        raise other_format_error(path, str(found), kind)


class _Sink(io.FileIO):
    """Keeps a failed write from HDF5, which could then not close the file and might crash at exit."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._deferring():
            while len(rest) and not self._error:
                rest = rest[super().write(rest[:LONGEST_CALL]) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._deferring():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":"), allow_nan=False).encode(), np.uint8)
