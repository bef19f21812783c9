"""What both kinds of file share: checksummed arrays in HDF5, listed in a checksummed JSON manifest.

HDF5 only lays the file out. Arrays are contiguous, and are read and written in pieces straight at their offsets, which
works on several threads, needs no lock, and cannot reach another file.
"""

from __future__ import annotations

import io
import json
import math
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import h5py
import numpy as np

import poprep
from ipusim.errors import popart_exception
from ipusim.pool import thread_count
from ipusim.types import Shape
from poprep.files import DamagedFileError, local_path, replacing
from poprep.files import FileName as FileName
from poprep.storage.checksums import joined_crc32
from poprep.storage.dtypes import EXTENDED_FLOATS
from poprep.storage.dtypes import dtype_name as dtype_name
from poprep.storage.dtypes import named_dtype as named_dtype

Kind = Literal["checkpoint", "executable"]
Item = TypeVar("Item")
Result = TypeVar("Result")

VERSIONS: dict[Kind, int] = {"checkpoint": 2, "executable": 1}
"""The format version that this release writes, and the newest that it reads."""
VERSION = max(VERSIONS.values())
PIECE_BYTES = 1 << 23
"""How much of an array one thread reads or writes at a time, and one rank sends."""

_MANIFEST = "manifest"
_LIBVER = ("v110", "v110")  # Earlier layouts have no checksums on HDF5's own structures.
_CHUNK = 1 << 20  # It stays in the processor's cache between being read and being checksummed.
_LONGEST_CALL = 1 << 30  # macOS refuses to read or write 2 GB at once.


def dataset_path(group: str, name: str) -> str:
    """Return where a tensor is stored. HDF5 gives "/", NUL, "." and "" meanings, so names are percent-encoded."""
    encoded = {"": "%", ".": "%2E"}.get(name) or quote(name, safe="", errors="surrogatepass")
    return f"{group}/{encoded}"


def on_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `work(item)` for each item, computed on this rank's share of the cores."""
    if len(items) <= 1:
        return list(map(work, items))
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class Stored:
    """One array of a file."""

    shape: Shape
    dtype: np.dtype
    crc32: int = 0
    offset: int = 0
    """This and `crc32` are known only in poprep's own files."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Reserved:
    """Room for one array in a file. Its pieces may be written in any order, and from any thread."""

    def __init__(self, stored: Stored, sink: _Sink) -> None:
        self.stored, self._sink = stored, sink
        self._written: list[tuple[int, int, int]] = []

    def write(self, start: int, piece: np.ndarray) -> None:
        """Write the elements of `piece` from the flat index `start` on."""
        data, first = _bytes_of(np.asarray(piece, self.stored.dtype, order="C")), start * self.stored.dtype.itemsize
        self._sink.write_at(data, self.stored.offset + first)
        self._written.append((first, zlib.crc32(data.data), len(data)))

    def listing(self) -> dict[str, Any]:
        """Return the array's entry in the manifest, once every element has been written."""
        stored, pieces = self.stored, sorted(self._written)
        ends = [0, *(first + size for first, _, size in pieces)]
        assert ends == [*(first for first, _, _ in pieces), stored.nbytes], "The pieces must cover the array once."
        crc32 = joined_crc32((crc32, size) for _, crc32, size in pieces)
        return {"dtype": dtype_name(stored.dtype), "shape": list(stored.shape), "crc32": crc32}


class Writer:
    """A file that `writing` has opened."""

    def __init__(self, file: h5py.File, sink: _Sink) -> None:
        self._file, self._sink = file, sink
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
        lengths, element = _in_hdf5(shape, dtype)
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


def piece_length(dtype: np.dtype) -> int:
    """The number of elements in `PIECE_BYTES`."""
    return max(1, PIECE_BYTES // max(1, dtype.itemsize))


@contextmanager
def writing(path: FileName, kind: Kind) -> Iterator[Writer]:
    """Open a file to write. It appears, whole, when the block ends. Missing folders are made."""
    with replacing(path, make_folders=True) as temporary, _Sink(temporary, "w+") as sink:
        with h5py.File(sink, "w", libver=_LIBVER) as file:
            file.create_group("variables")
            writer = Writer(file, sink)
            yield writer
            header = {"kind": kind, "version": VERSIONS[kind], "writer": f"poprep {poprep.__version__}"}
            datasets = {name: room.listing() for name, room in writer.reserved.items()}
            manifest = _as_json(header | writer.contents | {"datasets": datasets})
            file.create_dataset(_MANIFEST, data=manifest).attrs["crc32"] = np.uint32(zlib.crc32(manifest.data))
        sink.check()


class Container:
    """An open file whose manifest and structure are sound. A save that replaces the file does not disturb it."""

    def __init__(self, path: FileName, kind: Kind | None = None) -> None:
        self.path = local_path(path)
        try:
            self._stream = io.FileIO(self.path)
        except OSError as error:
            remedy = " Name a file in it." if isinstance(error, IsADirectoryError) else ""
            raise popart_exception(f"Cannot open '{self.path}': {error.strerror}.{remedy}") from None
        self.close = weakref.finalize(self, self._stream.close)
        self.stamp = stamp_of(self._stream.fileno())
        self.size = self.stamp[0]
        self._is_verified = False
        try:
            with self.parsing(), h5py.File(self._stream, "r") as file:
                paths = self._hard_links(file)
                self.manifest, self.crc32 = self._read_manifest(file, paths)
                self._check_header(kind)
                self.datasets = {path: self._locate(file, path) for path in self.manifest["datasets"]}
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Container:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read(self, path: str) -> np.ndarray:
        """Return a new array, whose checksum has been compared now or by `verify`."""
        stored = self.datasets[path]
        array = np.empty(stored.shape, stored.dtype)
        data = _bytes_of(array)
        if self._is_verified and self._fill_unchanged(data, stored.offset):
            return array
        chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        self._compare(path, self._read_crc32(chunks, stored.offset))
        return array

    def read_part(self, path: str, start: int, out: np.ndarray) -> None:
        """Fill the flat array `out` with an array's elements from the flat index `start` on."""
        self.verify()  # A checksum covers a whole array, so a part cannot be checked by itself.
        stored = self.datasets[path]
        if not self._fill_unchanged(_bytes_of(out), stored.offset + start * stored.dtype.itemsize):
            raise self.damaged("it was overwritten after its checksums had been compared")

    def read_json(self, path: str) -> Any:
        """Return what `Writer.add_json` was given."""
        return json.loads(self.read(path).tobytes())

    def verify(self, progress: Callable[[int], object] = int) -> None:
        """Compare every checksum, in a few megabytes of memory. `progress` is told the size of each piece read."""
        if not self._is_verified:
            self.confirm(self.scan(0, 1, progress))

    def scan(self, share: int, shares: int, progress: Callable[[int], object] = int) -> list[int]:
        """Read one of `shares` nearly equal parts of the file's arrays, and return the checksums of its pieces."""

        def crc32(piece: tuple[int, int]) -> int:
            offset, size = piece
            buffer = np.empty(min(size, _CHUNK), np.uint8)
            progress(size)
            return self._read_crc32((buffer[: size - start] for start in range(0, size, _CHUNK)), offset)

        pieces = [piece for stored in self.datasets.values() for piece in _pieces(stored)]
        ends = np.cumsum([size for _, size in pieces])
        return on_threads(crc32, [x for x, end in zip(pieces, ends) if (end - x[1]) * shares // ends[-1] == share])

    def confirm(self, checksums: Iterable[int]) -> None:
        """Compare the manifest's checksums with what `scan` returned for every share, in order."""
        found = iter(checksums)
        for path, stored in self.datasets.items():
            self._compare(path, joined_crc32((next(found), size) for _, size in _pieces(stored)))
        self._is_verified = True

    def damaged(self, cause: str) -> DamagedFileError:
        """Return the error to raise for this file."""
        return damaged(self.path, cause)

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Blame the file for whatever goes wrong while its structure is interpreted."""
        try:
            yield
        except (popart_exception, MemoryError):
            raise
        except Exception as error:  # h5py raises anything up to SystemError.
            if "file signature not found" in str(error):
                raise self._foreign("it does not start like an HDF5 file") from None
            raise self.damaged(f"its structure cannot be read ({type(error).__name__}: {error})") from None

    def _foreign(self, cause: str) -> DamagedFileError:
        return DamagedFileError(
            f"'{self.path}' ({self.size:,} bytes) is not a poprep checkpoint or executable, or is damaged: {cause}. "
            "`poprep convert` makes a checkpoint of a file whose name ends in .safetensors, .npz or .onnx."
        )

    def _hard_links(self, file: h5py.File) -> set[str]:
        links: dict[str, bool] = {}
        file.visititems_links(lambda path, link: links.update({path: isinstance(link, h5py.HardLink)}))
        if others := [path for path, is_hard in links.items() if not is_hard]:
            raise self.damaged(f"'{others[0]}' is a link, and links are never followed")
        return set(links)

    def _read_manifest(self, file: h5py.File, paths: set[str]) -> tuple[dict[str, Any], int]:
        if _MANIFEST not in paths:
            raise self._foreign("it is HDF5, but has no manifest")
        dataset = file[_MANIFEST]
        offset = self._offset(dataset)
        data = np.empty(dataset.nbytes, np.uint8)
        self._fill(data, offset)
        if (crc32 := zlib.crc32(data.data)) != dataset.attrs["crc32"]:
            raise self.damaged("its manifest fails its checksum")
        return json.loads(data.tobytes()), crc32

    def _check_header(self, kind: Kind | None) -> None:
        found = self.manifest["kind"]
        if self.manifest["version"] > (newest := VERSIONS.get(found, VERSION)):
            raise popart_exception(
                f"'{self.path}' has format version {self.manifest['version']}, which is newer than the version "
                f"{newest} that this poprep ({poprep.__version__}) reads. Upgrade poprep."
            )
        uses = {"checkpoint": "poprep.load_checkpoint", "executable": "session.loadExecutable"}
        if found not in ([kind] if kind else uses):
            remedy = f"Load it with {uses[found]}." if found in uses else "Upgrade poprep."
            raise popart_exception(
                f"'{self.path}' is a file of the kind '{found}', but {kind or ' or '.join(uses)} is needed. {remedy}"
            )

    def _locate(self, file: h5py.File, path: str) -> Stored:
        listed, dataset = self.manifest["datasets"][path], file[path]
        shape, dtype = tuple(listed["shape"]), named_dtype(listed["dtype"])
        if (dataset.shape, dataset.dtype) != _in_hdf5(shape, dtype):
            raise self.damaged(f"'{path}' does not have the shape and dtype that the manifest lists")
        return Stored(shape, dtype, listed["crc32"], self._offset(dataset))

    def _offset(self, dataset: h5py.Dataset) -> int:
        if not dataset.nbytes:
            return 0
        offset = None if dataset.external or dataset.is_virtual else dataset.id.get_offset()
        if offset is None or offset + dataset.nbytes > self.size:
            raise self.damaged(f"'{dataset.name}' is not stored uncompressed, in one piece, within the file")
        return offset

    def _read_crc32(self, chunks: Iterable[np.ndarray], offset: int) -> int:
        """Fill `chunks` one after the other from `offset` on, and return the checksum of all that was read."""
        crc32 = 0
        for chunk in chunks:
            self._fill(chunk, offset)
            offset, crc32 = offset + len(chunk), zlib.crc32(chunk.data, crc32)
        return crc32

    def _compare(self, path: str, crc32: int) -> None:
        if crc32 != self.datasets[path].crc32:
            raise self.damaged(f"'{path}' fails its checksum")

    def _fill_unchanged(self, data: np.ndarray, offset: int) -> bool:
        """Fill `data`, and tell whether the file is still as it was when it was opened."""
        # Most of the time goes into first touching the memory, which threads can share.
        starts = range(0, len(data), PIECE_BYTES)
        on_threads(lambda start: self._fill(data[start : start + PIECE_BYTES], offset + start), starts)
        return stamp_of(self._stream.fileno()) == self.stamp

    def _fill(self, data: np.ndarray, offset: int) -> None:
        if self._stream.closed:
            raise popart_exception(f"'{self.path}' has been closed. Read from it inside the `with` block.")
        while len(data):
            try:
                count = os.preadv(self._stream.fileno(), [data[:_LONGEST_CALL].data], offset)
            except OSError as error:
                raise self.damaged(f"byte {offset:,} cannot be read ({error.strerror})") from None
            if not count:
                raise self.damaged("it is truncated")
            data, offset = data[count:], offset + count


def stamp_of(file: FileName | int) -> list[int]:
    """A file's size, time of last write and inode. They are the same on every host that shares the file."""
    status = os.stat(file)
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def damaged(path: FileName, cause: str) -> DamagedFileError:
    """Return the error to raise for a damaged file of any format."""
    return DamagedFileError(f"'{path}' is damaged: {cause}. Use an earlier file, or another copy of it.")


class _Sink(io.FileIO):
    """Keeps a failed write from HDF5, which could then not close the file and might crash at exit."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._deferring():
            while len(rest) and not self._error:
                rest = rest[super().write(rest[:_LONGEST_CALL]) :]
        return len(whole)

    def write_at(self, data: np.ndarray, offset: int) -> None:
        while len(data):
            count = os.pwrite(self.fileno(), data[:_LONGEST_CALL].data, offset)
            data, offset = data[count:], offset + count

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


def _pieces(stored: Stored) -> list[tuple[int, int]]:
    """The offset and size of each piece of an array."""
    starts = range(0, stored.nbytes, PIECE_BYTES)
    return [(stored.offset + start, min(PIECE_BYTES, stored.nbytes - start)) for start in starts]


def _in_hdf5(shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
    """HDF5 lacks some types. Such floats are stored as unsigned integers, and the rest as bytes along a last axis."""
    if dtype in EXTENDED_FLOATS:
        return shape, np.dtype(f"u{dtype.itemsize}")
    if dtype.kind in "biufc":
        return shape, dtype
    return shape if dtype.itemsize == 1 else (*shape, dtype.itemsize), np.dtype(np.uint8)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":"), allow_nan=False).encode(), np.uint8)
