"""Reading a container, and finding any damage to it."""

from __future__ import annotations

import io
import json
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from ipusim.errors import popart_exception
from poprep.files.atomic import DamagedFileError, FileName, local_path
from poprep.files.container.checksums import joined_crc32
from poprep.files.container.layout import MANIFEST, VERSIONS, Kind, Stored, bytes_of, in_hdf5
from poprep.files.container.pieces import LONGEST_CALL, PIECE_BYTES, on_threads
from poprep.files.dtypes import named_dtype
from poprep.files.formats import format_in
from poprep.version import POPREP_VERSION

_CHUNK = 1 << 20  # It stays in the processor's cache between being read and being checksummed.


class ForeignFileError(popart_exception):
    """A file is in a known format, but is not poprep's own."""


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
                links = self._links(file)
                if MANIFEST not in links:
                    raise self._foreign("HDF5")
                if others := [path for path, is_hard in links.items() if not is_hard]:
                    raise self.damaged(f"'{others[0]}' is a link, and links are never followed")
                self.manifest, self.crc32 = self._read_manifest(file)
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
        data = bytes_of(array)
        if self._is_verified and self._fill_unchanged(data, stored.offset):
            return array
        chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        self._compare(path, self._read_crc32(chunks, stored.offset))
        return array

    def read_part(self, path: str, start: int, out: np.ndarray) -> None:
        """Fill the flat array `out` with an array's elements from the flat index `start` on."""
        self.verify()  # A checksum covers a whole array, so a part cannot be checked by itself.
        stored = self.datasets[path]
        if not self._fill_unchanged(bytes_of(out), stored.offset + start * stored.dtype.itemsize):
            raise changed(self.path)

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
                raise self._foreign(format_in(self.path)) from None
            raise self.damaged(f"its structure cannot be read ({type(error).__name__}: {error})") from None

    def _foreign(self, format: str | None) -> popart_exception:
        subject = f"'{self.path}' ({self.size:,} bytes) is not a poprep checkpoint or executable"
        remedy = "`poprep convert` makes a checkpoint of a safetensors, PyTorch, .npz or ONNX file."
        if format:
            return ForeignFileError(f"{subject}, but another program's {format} file. {remedy}")
        return DamagedFileError(f"{subject}, or is damaged: it does not start like an HDF5 file. {remedy}")

    def _links(self, file: h5py.File) -> dict[str, bool]:
        """Every path in the file, with whether it is a hard link."""
        links: dict[str, bool] = {}
        file.visititems_links(lambda path, link: links.update({path: isinstance(link, h5py.HardLink)}))
        return links

    def _read_manifest(self, file: h5py.File) -> tuple[dict[str, Any], int]:
        dataset = file[MANIFEST]
        offset = self._offset(dataset)
        data = np.empty(dataset.nbytes, np.uint8)
        self._fill(data, offset)
        if (crc32 := zlib.crc32(data.data)) != dataset.attrs["crc32"]:
            raise self.damaged("its manifest fails its checksum")
        return json.loads(data.tobytes()), crc32

    def _check_header(self, kind: Kind | None) -> None:
        found = self.manifest["kind"]
        if self.manifest["version"] > (newest := VERSIONS.get(found, max(VERSIONS.values()))):
            raise popart_exception(
                f"'{self.path}' has format version {self.manifest['version']}, which is newer than the version "
                f"{newest} that this poprep ({POPREP_VERSION}) reads. Upgrade poprep."
            )
        uses = {
            "checkpoint": "poprep.load_checkpoint",
            "executable": "session.loadExecutable",
            "trace": "poprep.load_trace",
        }
        if found not in ([kind] if kind else uses):
            remedy = f"Load it with {uses[found]}." if found in uses else "Upgrade poprep."
            raise popart_exception(
                f"'{self.path}' is a file of the kind '{found}', but {kind or ' or '.join(uses)} is needed. {remedy}"
            )

    def _locate(self, file: h5py.File, path: str) -> Stored:
        listed, dataset = self.manifest["datasets"][path], file[path]
        shape, dtype = tuple(listed["shape"]), named_dtype(listed["dtype"])
        if (dataset.shape, dataset.dtype) != in_hdf5(shape, dtype):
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
                count = os.preadv(self._stream.fileno(), [data[:LONGEST_CALL].data], offset)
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


def changed(path: FileName) -> popart_exception:
    """Return the error to raise for a file that was written to while it was open."""
    return popart_exception(f"'{path}' was overwritten while it was being read. Load it again once it is complete.")


def _pieces(stored: Stored) -> list[tuple[int, int]]:
    """The offset and size of each piece of an array."""
    starts = range(0, stored.nbytes, PIECE_BYTES)
    return [(stored.offset + start, min(PIECE_BYTES, stored.nbytes - start)) for start in starts]
