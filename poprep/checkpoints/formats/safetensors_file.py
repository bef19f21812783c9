"""Files in the safetensors format: single ones, and shards with a JSON index, as Hugging Face keeps large models."""

from __future__ import annotations

import io
import json
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ipusim.errors import popart_exception
from poprep.checkpoints.checkpoint_file import decoded_listing, encoded_listing
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.formats.shard_index import INDEX_NAME, read_index
from poprep.checkpoints.metadata import from_inline, inline
from poprep.checkpoints.source import Listed, Source, role_by_name, tied_names
from poprep.files.atomic import replacing, scratch_for, write_text
from poprep.files.container import PIECE_BYTES, Stored, changed, damaged, stamp_of
from poprep.files.container.layout import bytes_of
from poprep.files.sets import replacing_set

INDEX_SUFFIX = ".safetensors.index.json"
SHARD_BYTES = 1 << 30

_OWN_KEY = "poprep"  # In the header's table of texts: JSON of what the format itself has no place for.
_EXTRAS_BYTES = 1 << 24  # A header may have 100 MB, and holds arrays as text.
_DTYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "C64": np.complex64,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class SafetensorsFile(Source):
    """The tensors of one file, or of the shards that an index names. The format has no checksums."""

    def __init__(self, path: Path) -> None:
        self._path, self.label, self.stamp = path, f"'{path}'", stamp_of(path)
        index = read_index(path) if INDEX_NAME.fullmatch(path.name) else {}
        self._shards = {file: _Shard(file) for file in dict.fromkeys(index.values()) or [path]}
        if stamp_of(path) != self.stamp:  # Some shards may be those of another index.
            raise changed(path)
        self._file_of = index or dict.fromkeys(self._shards[path].header, path)
        stored = {name: self._shards[file].stored(name) for name, file in self._file_of.items()}
        self._texts = {key: text for shard in self._shards.values() for key, text in shard.texts.items()}
        self.listed = {name: Listed(role_by_name(name), array) for name, array in stored.items()}
        with _parsing(path):
            self._own = json.loads(self._texts.pop(_OWN_KEY, "null"))
            if self._own:
                # Another program may have edited the tensors, and kept the header.
                shapes = self._own["shapes"]
                known = {name: x for name, x in stored.items() if name in shapes}
                for name, listed in decoded_listing(self._own, known).items():
                    if name in known or name not in stored:
                        is_resized = shapes[listed.tie or name] != list(listed.stored.shape)
                        self.listed[name] = replace(listed, grouping=None) if is_resized else listed
                        self._file_of[name] = self._file_of[listed.tie or name]
                self.only = self._own.get("only")

    @property
    def metadata(self) -> Any:
        """The metadata of the checkpoint that it was converted from, or else the header's texts, if it has any."""
        if not self._own:
            return self._texts or None
        with _parsing(self._path):
            return from_inline(self._own)

    @property
    def extras(self) -> Extras:
        """Those of the checkpoint that it was converted from."""
        with _parsing(self._path):
            return Extras.from_inline(self._own["extras"]) if self._own and "extras" in self._own else Extras()

    def read(self, name: str) -> np.ndarray:
        """Return a new array."""
        stored = self.listed[name].stored
        array = np.empty(stored.shape, stored.dtype)
        self.read_part(name, 0, array.reshape(-1))
        return array

    def read_part(self, name: str, start: int, out: np.ndarray, per_replica: bool = False) -> None:
        """Read only the bytes that go into `out`."""
        self._shards[self._file_of[name]].fill(bytes_of(out), self.listed[name].stored.offset + start * out.itemsize)

    def close(self) -> None:
        """Close the files."""
        for shard in self._shards.values():
            shard.close()


class _Shard:
    """The library checks the file, but does not read the tensors: it maps them, and a file that shrinks then kills."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._stream = io.FileIO(path)
        except OSError as error:
            raise popart_exception(f"Cannot open '{path}': {error.strerror}.") from None
        self.close = weakref.finalize(self, self._stream.close)
        self._stamp = stamp_of(self._stream.fileno())
        with _parsing(path), safetensors.safe_open(path, framework="np", backend="pread") as checked:
            length = int.from_bytes(self._stream.read(8), "little")
            header = json.loads(self._stream.read(length))
            self.header: dict[str, Any] = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            self.texts: dict[str, str] = checked.metadata() or {}
        self._data_start = 8 + length

    def stored(self, name: str) -> Stored:
        if (entry := self.header.get(name)) is None:
            raise damaged(self._path, f"it lacks {name!r}, which its index lists")
        if entry["dtype"] not in _DTYPES:
            raise popart_exception(
                f"{name!r} in '{self._path}' has the type {entry['dtype']}, which poprep does not read. Save the "
                "model in 8, 16 or 32 bits."
            )
        offset = self._data_start + entry["data_offsets"][0]
        return Stored(tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]]), offset=offset)

    def fill(self, data: np.ndarray, offset: int) -> None:
        if self._stream.closed:
            raise popart_exception(f"'{self._path}' has been closed. Read from it inside the `with` block.")
        with _parsing(self._path):
            while len(data) and (count := os.preadv(self._stream.fileno(), [data[:PIECE_BYTES].data], offset)):
                data, offset = data[count:], offset + count
        if len(data) or stamp_of(self._stream.fileno()) != self._stamp:
            raise changed(self._path)


def files_replaced_by(path: Path) -> list[Path]:
    """Return the existing files that make way when `path` is written: for an index, also the model's other files.

    Loaders prefer a single file of the same stem to an index, so that is among them.
    """
    if not _is_index(path) or not path.parent.is_dir():
        return [path] if path.exists() else []
    pattern = re.compile(re.escape(path.name[: -len(INDEX_SUFFIX)]) + r"(-\d{5}-of-\d{5})?\.safetensors")
    return sorted(file for file in path.parent.iterdir() if file == path or pattern.fullmatch(file.name))


def _shards_of(path: Path, source: Source, shard_bytes: int) -> dict[Path, list[str]]:
    """Return the files of the index `path`, each with the names of its tensors."""
    shards: list[list[str]] = []
    room = 0
    for name in tied_names(source.listed):
        listed = source.listed[name]
        if not shards or listed.stored.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= listed.stored.nbytes
    stem = path.name[: -len(INDEX_SUFFIX)]
    return {path.with_name(f"{stem}-{n:05}-of-{len(shards):05}.safetensors"): x for n, x in enumerate(shards, 1)}


def write_as_safetensors(path: Path, source: Source, shard_bytes: int = SHARD_BYTES, force: bool = False) -> None:
    """Write one file or, if `path` names an index, shards of about `shard_bytes`. One file at a time is in memory.

    A single file that loaders would prefer to the index is refused, or with `force` removed. A tied weight is written
    under its first name only, as safetensors' own `load_model` demands.
    """
    types = set(map(np.dtype, _DTYPES.values()))
    if unfit := [name for name, x in source.listed.items() if x.stored.dtype not in types or name == "__metadata__"]:
        raise popart_exception(
            f"The safetensors format cannot hold {unfit[0]!r}, which is {source.listed[unfit[0]].stored}. Drop it "
            "by renaming it to nothing, or convert to .npz instead."
        )
    texts = _header_texts(source)
    if not _is_index(path):
        with replacing(path, make_folders=True) as temporary:
            _write_file(temporary, source, list(tied_names(source.listed)), texts)
        return
    single, shards = path.with_name(path.name[: -len(".index.json")]), _shards_of(path, source, shard_bytes)
    if single.exists() and not force:
        raise popart_exception(f"Loaders would read '{single}' instead of '{path}'. Remove it, or choose another name.")
    predecessor = path if path.exists() else single

    def write_index(places: Mapping[Path, Path]) -> None:
        size = sum(source.listed[name].stored.nbytes for name in tied_names(source.listed))
        files = {name: places[file].name for file, names in shards.items() for name in names}
        index = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
        write_text(path, index, make_folders=True, like=predecessor)

    earlier = [file for file in files_replaced_by(path) if file != path]
    with replacing_set(path, shards, write_index, like=earlier[0] if earlier else path) as temporaries:
        for file, names in shards.items():
            _write_file(temporaries[file], source, names, texts)
            texts.pop(_OWN_KEY, None)
    for file in (file for file in earlier if file not in shards):
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise popart_exception(f"'{path}' is written, but cannot remove '{file}': {error.strerror}.") from None


def _write_file(temporary: Path, source: Source, names: list[str], texts: dict[str, str]) -> None:
    with scratch_for(temporary) as scratch:
        try:
            # The library takes an array's memory as it lies, whatever its strides.
            safetensors.numpy.save_file({x: np.asarray(source[x], order="C") for x in names}, scratch, texts)
        except safetensors.SafetensorError as error:
            raise OSError(error) from None


def fits_in_header(extras: Extras) -> bool:
    """Tell whether the extras are small enough to be written."""
    return sum(read().nbytes for read in extras.arrays.values()) <= _EXTRAS_BYTES


def _header_texts(source: Source) -> dict[str, str]:
    metadata = source.metadata
    texts = {"format": "pt"}  # transformers refuses a file that has texts, but not this one.
    if isinstance(metadata, dict):
        texts |= {key: text for key, text in metadata.items() if type(key) is type(text) is str and key != "format"}
    shapes = {name: source.listed[name].stored.shape for name in tied_names(source.listed)}
    own = encoded_listing(source.listed, None) | {"shapes": shapes} | inline(metadata)
    if source.only:
        own["only"] = source.only
    if source.extras.listing() and fits_in_header(source.extras):
        own["extras"] = source.extras.inline()
    return texts | {_OWN_KEY: json.dumps(own, separators=(",", ":"))}


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (popart_exception, MemoryError):
        raise
    except Exception as error:
        raise damaged(path, f"it cannot be read as safetensors ({type(error).__name__}: {error})") from None
