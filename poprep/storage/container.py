"""What both kinds of file share: checksummed arrays in HDF5, listed in a checksummed JSON manifest.

HDF5 only lays the file out. Arrays are contiguous and are read straight from their offsets, which works on several
threads, needs no lock, and cannot reach another file.
"""

from __future__ import annotations

import io
import json
import math
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import h5py
import numpy as np

import poprep
from ipusim.errors import popart_exception
from ipusim.pool import thread_count
from ipusim.types import FLOAT8S, Shape
from poprep.files import replacing
from poprep.storage.errors import DamagedFileError

VERSION = 1

FileName = str | os.PathLike[str]
Kind = Literal["checkpoint", "executable"]

_MANIFEST = "manifest"
_LIBVER = ("v110", "v110")  # Earlier layouts have no checksums on HDF5's own structures.
_CHUNK = 1 << 20  # It stays in the processor's cache between being read and being checksummed.
_SHARE = 1 << 23  # What one thread reads at a time.
_LONGEST_CALL = 1 << 30  # macOS refuses to read or write 2 GB at once.
_FLOAT8_BY_NAME = {dtype.name: dtype for dtype in FLOAT8S}


def dataset_path(group: str, name: str) -> str:
    """HDF5 gives "/", NUL, "." and "" meanings of their own, so names are percent-encoded."""
    encoded = {"": "%", ".": "%2E"}.get(name) or quote(name, safe="", errors="surrogatepass")
    return f"{group}/{encoded}"


def dtype_name(dtype: np.dtype) -> str:
    if dtype in FLOAT8S or dtype.kind in "biufc":
        return dtype.name
    if dtype.kind in "SUMm":
        return dtype.str
    raise popart_exception(f"Cannot store an array of dtype {dtype}. Convert it to numbers or text.")


def named_dtype(name: str) -> np.dtype:
    dtype = _FLOAT8_BY_NAME[name] if name in _FLOAT8_BY_NAME else np.dtype(name)
    if dtype_name(dtype) != name:  # Bytes read into an array of objects would be followed as pointers.
        raise ValueError(f"{name!r} is not the name of a dtype")
    return dtype


@dataclass(frozen=True)
class Stored:
    """One array of a file."""

    shape: Shape
    dtype: np.dtype
    crc32: int
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


class Writer:
    def __init__(self, file: h5py.File, sink: _Sink, pool: ThreadPoolExecutor) -> None:
        self._file, self._sink, self._pool = file, sink, pool
        self.datasets: dict[str, dict[str, Any]] = {}
        self.contents: dict[str, Any] = {}
        """What the manifest says besides, as JSON."""

    def add(self, path: str, array: np.ndarray) -> str:
        """Write an array at `path`, and return that."""
        name = dtype_name(array.dtype)
        array = np.asarray(array, named_dtype(name), order="C")
        data = _bytes_of(array)
        crc32 = self._pool.submit(zlib.crc32, data.data)
        shape, dtype = _in_hdf5(array.shape, array.dtype)
        self._file.create_dataset(path, data=data.view(dtype).reshape(shape))
        self._sink.check()
        self.datasets[path] = {"dtype": name, "shape": list(array.shape), "crc32": crc32.result()}
        return path

    def add_json(self, path: str, value: Any) -> str:
        return self.add(path, _as_json(value))


@contextmanager
def writing(path: FileName, kind: Kind) -> Iterator[Writer]:
    """The file appears, whole, when the block ends. Missing folders are made."""
    target = Path(path).expanduser()
    with replacing(target) as temporary, ThreadPoolExecutor(1) as pool:
        temporary.parent.mkdir(parents=True, exist_ok=True)
        with _Sink(temporary, "w+") as sink:
            with h5py.File(sink, "w", libver=_LIBVER) as file:
                file.create_group("variables")
                writer = Writer(file, sink, pool)
                yield writer
                header = {"kind": kind, "version": VERSION, "writer": f"poprep {poprep.__version__}"}
                manifest = _as_json(header | writer.contents | {"datasets": writer.datasets})
                file.create_dataset(_MANIFEST, data=manifest).attrs["crc32"] = np.uint32(zlib.crc32(manifest.data))
            sink.check()


class Container:
    """An open file whose manifest and structure are sound. A save that replaces the file does not disturb it."""

    def __init__(self, path: FileName, kind: Kind | None = None) -> None:
        self.path = Path(path).expanduser()
        try:
            self._stream = io.FileIO(self.path)
        except OSError as error:
            remedy = " Name a file in it." if isinstance(error, IsADirectoryError) else ""
            raise popart_exception(f"Cannot open '{self.path}': {error.strerror}.{remedy}") from None
        self.close = weakref.finalize(self, self._stream.close)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        self._verified: set[str] = set()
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
        if path in self._verified:
            self._fill_on_threads(data, stored.offset)
            if self._current_stamp() == self._stamp:
                return array
        self._check(path, (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)))
        return array

    def read_json(self, path: str) -> Any:
        return json.loads(self.read(path).tobytes())

    def verify(self) -> None:
        """Compare every checksum, in a few megabytes of memory."""

        def scan(path: str) -> None:
            size = self.datasets[path].nbytes
            buffer = np.empty(min(size, _CHUNK), np.uint8)
            self._check(path, (buffer[: size - start] for start in range(0, size, _CHUNK)))

        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(scan, self.datasets.keys() - self._verified))
        self._verified = set(self.datasets)

    def damaged(self, cause: str) -> DamagedFileError:
        return DamagedFileError(f"'{self.path}' is damaged: {cause}. Use an earlier file, or another copy of it.")

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Blame the file for whatever goes wrong while its structure is interpreted."""
        try:
            yield
        except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
            if "file signature not found" in str(error):
                raise self._foreign("it does not start like an HDF5 file") from None
            raise self.damaged(f"its structure cannot be read ({type(error).__name__}: {error})") from None

    def _foreign(self, cause: str) -> DamagedFileError:
        return DamagedFileError(
            f"'{self.path}' ({self.size:,} bytes) is not a poprep checkpoint or executable, or is damaged: {cause}. "
            "`poprep convert` makes a checkpoint of an ONNX or .npz file."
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
        if self.manifest["version"] > VERSION:
            raise popart_exception(
                f"'{self.path}' has format version {self.manifest['version']}, which is newer than the version "
                f"{VERSION} that this poprep ({poprep.__version__}) reads. Upgrade poprep."
            )
        uses = {"checkpoint": "poprep.load_checkpoint", "executable": "session.loadExecutable"}
        found = self.manifest["kind"]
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

    def _check(self, path: str, pieces: Iterable[np.ndarray]) -> None:
        """Read a dataset into successive `pieces`, and compare its checksum."""
        offset, crc32 = self.datasets[path].offset, 0
        for piece in pieces:
            self._fill(piece, offset)
            offset, crc32 = offset + len(piece), zlib.crc32(piece.data, crc32)
        if crc32 != self.datasets[path].crc32:
            raise self.damaged(f"'{path}' fails its checksum")

    def _fill_on_threads(self, data: np.ndarray, offset: int) -> None:
        """The time goes into first touching the memory, which threads can share."""
        if len(data) <= _SHARE:
            self._fill(data, offset)
            return
        with ThreadPoolExecutor(thread_count()) as pool:
            starts = range(0, len(data), _SHARE)
            list(pool.map(lambda start: self._fill(data[start : start + _SHARE], offset + start), starts))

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

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns


class _Sink(io.FileIO):
    """Keeps a failed write from HDF5, which could then not close the file and might crash at exit."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._deferring():
            while len(rest) and not self._error:
                rest = rest[super().write(rest[:_LONGEST_CALL]) :]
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


def _in_hdf5(shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
    """What HDF5 has no type for is stored as bytes, with a last axis if an element has several."""
    if dtype not in FLOAT8S and dtype.kind in "biufc":
        return shape, dtype
    return shape if dtype.itemsize == 1 else (*shape, dtype.itemsize), np.dtype(np.uint8)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":"), allow_nan=False).encode(), np.uint8)
