"""NumPy's .npz files, read and written one array at a time."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.source import Listed, Source, role_by_name
from poprep.files.atomic import DamagedFileError, replacing
from poprep.files.container import PIECE_BYTES, Stored, damaged, stamp_of
from poprep.files.dtypes import as_array, structured

_ENTRY_SIGNATURE = b"PK\x01\x02"


class NpzFile(Source):
    """The arrays of an .npz file. Nothing in it is unpickled."""

    def __init__(self, path: Path) -> None:
        self._path, self.label, self.stamp = path, f"'{path}'", stamp_of(path)
        with self._parsing():
            self._archive = zipfile.ZipFile(path)
            try:
                self._members = {x.filename.removesuffix(".npy"): x for x in self._archive.infolist()}
                for member in self._members.values():
                    self._archive.open(member).close()  # Compares the two copies of its name.
                    if _ENTRY_SIGNATURE in member.comment:  # A wrong length, which no checksum covers.
                        raise damaged(path, "an entry of its table of contents runs over the next")
                arrays = [name for name, member in self._members.items() if member.filename.endswith(".npy")]
                self.listed = {name: Listed(role_by_name(name), self._stored(name)) for name in arrays}
            except BaseException:
                self.close()
                raise

    def read(self, name: str) -> np.ndarray:
        """Return a new array. If it fails its checksum, raise `DamagedFileError`."""
        with self._parsing(), self._archive.open(self._members[name]) as member:
            return as_array(np.lib.format.read_array(member, allow_pickle=False), f"{name!r} in {self.label}")

    def scan(self, share: int, shares: int) -> list[int]:
        """Compare the checksums of this share of the arrays."""
        for name in list(self)[share::shares]:
            self._verify(name)
        return []

    def close(self) -> None:
        """Close the file."""
        super().close()
        self._archive.close()

    def _stored(self, name: str) -> Stored:
        with self._archive.open(self._members[name]) as member:
            is_short = np.lib.format.read_magic(member) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(member)
            data_bytes = self._members[name].file_size - member.tell()
        if dtype.hasobject:
            self._verify(name)
            raise popart_exception(
                f"Cannot read {name!r} in {self.label}: Object arrays need pickle, which can run code. Save numbers."
            )
        # zipfile compares a checksum only at a member's end, which a header with too small a shape would hide.
        if Stored(shape, dtype).nbytes != data_bytes:
            raise damaged(self._path, f"the size of {name!r} is not the one that its header gives")
        return Stored(shape, as_array(np.empty(0, dtype), f"{name!r} in {self.label}").dtype)

    def _verify(self, name: str) -> None:
        with self._parsing(), self._archive.open(self._members[name]) as member:
            while member.read(PIECE_BYTES):
                pass

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (popart_exception, MemoryError):
            raise
        except Exception as error:
            raise DamagedFileError(
                f"Cannot read {self.label}: it is damaged, or is not an .npz file ({error}). Use another copy of it."
            ) from None


def write_as_npz(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file. `np.savez` would need all the arrays at once, and could not take the name "file"."""
    if unfit := [name for name in tensors if "\0" in name]:
        raise popart_exception(f"An .npz file cannot hold the name {unfit[0]!r}. Convert to ONNX instead.")
    with replacing(path, make_folders=True) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.view(structured(array.dtype)), allow_pickle=False)
