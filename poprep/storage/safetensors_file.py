"""Files in the safetensors format: single ones, and shards with a JSON index, as Hugging Face keeps large models."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ipusim.errors import popart_exception
from ipusim.types import Shape
from poprep.files import replacing, scratch_for
from poprep.storage.checkpoint_file import decoded_listing, encoded_listing
from poprep.storage.container import Stored, damaged, piece_length, stamp_of
from poprep.storage.metadata import from_inline, inline
from poprep.storage.source import Listed, Source, role_by_name

INDEX_SUFFIX = ".safetensors.index.json"
SHARD_BYTES = 1 << 30

_OWN_KEY = "poprep"  # In the header's table of texts: JSON of what the format itself has no place for.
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
        index = _read_index(path) if _is_index(path) else {}
        self._shards = {file: _Shard(file) for file in dict.fromkeys(index.values()) or [path]}
        self._file_of = index or dict.fromkeys(self._shards[path].names, path)
        self._float8: tuple[Path, dict[str, Any]] | None = None
        stored = {name: self._shards[file].stored(name) for name, file in self._file_of.items()}
        self._texts = {key: text for shard in self._shards.values() for key, text in shard.texts.items()}
        self.listed = {name: Listed(role_by_name(name), array) for name, array in stored.items()}
        with _parsing(path):
            self._own = json.loads(self._texts.pop(_OWN_KEY, "null"))
            if self._own:
                # Another program may have edited the tensors, and kept the header.
                shapes = self._own["shapes"]
                known = {name: x for name, x in stored.items() if shapes.get(name) == list(x.shape)}
                self.listed |= decoded_listing(self._own, known)

    @property
    def metadata(self) -> Any:
        """The metadata of the checkpoint that it was converted from, or else the header's texts, if it has any."""
        if not self._own:
            return self._texts or None
        with _parsing(self._path):
            return from_inline(self._own)

    def read(self, name: str) -> np.ndarray:
        """Return a tensor."""
        file, stored = self._file_of[name], self.listed[name].stored
        with _parsing(file):
            if not _is_float8(stored):
                return self._shards[file].handle.get_tensor(name)
            # The library gives NumPy no float8 tensor by itself, but only the bytes of all in a file.
            if not self._float8 or self._float8[0] != file:
                self._float8 = file, dict(safetensors.deserialize(file.read_bytes()))
            return np.frombuffer(self._float8[1][name]["data"], stored.dtype).reshape(stored.shape)

    def read_part(self, name: str, start: int, out: np.ndarray, per_replica: bool = False) -> None:
        """Read a large tensor a piece at a time, so that no rank holds the whole of one that it has a part of."""
        file, stored = self._file_of[name], self.listed[name].stored
        if _is_float8(stored) or stored.size <= (limit := piece_length(stored.dtype)):
            super().read_part(name, start, out)
            return
        with _parsing(file):
            tensor = self._shards[file].handle.get_slice(name)
            while len(out):
                piece = np.ravel(tensor[_block_at(start, stored.shape, min(limit, len(out)))])
                out[: piece.size] = piece
                start, out = start + piece.size, out[piece.size :]

    def close(self) -> None:
        """Close the files."""
        super().close()
        self._shards, self._float8 = {}, None


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _parsing(path):
            self.handle = safetensors.safe_open(path, framework="np")
        self.names: list[str] = self.handle.keys()
        self.texts: dict[str, str] = self.handle.metadata() or {}

    def stored(self, name: str) -> Stored:
        with _parsing(self.path):
            header = self.handle.get_slice(name)
        if header.get_dtype() not in _DTYPES:
            raise popart_exception(
                f"{name!r} in '{self.path}' has the type {header.get_dtype()}, which poprep does not read. Save the "
                "model in 8, 16 or 32 bits."
            )
        return Stored(tuple(header.get_shape()), np.dtype(_DTYPES[header.get_dtype()]))


def shard_paths(path: Path, source: Source, shard_bytes: int = SHARD_BYTES) -> dict[Path, list[str]]:
    """Return the files that `write_as_safetensors` puts tensors in, each with their names."""
    if not _is_index(path):
        return {path: list(source)}
    shards: list[list[str]] = []
    room = 0
    for name, listed in source.listed.items():
        if not shards or listed.stored.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= listed.stored.nbytes
    stem = path.name[: -len(INDEX_SUFFIX)]
    return {path.with_name(f"{stem}-{n:05}-of-{len(shards):05}.safetensors"): x for n, x in enumerate(shards, 1)}


def write_as_safetensors(path: Path, source: Source, shard_bytes: int = SHARD_BYTES) -> None:
    """Write one file or, if `path` names an index, shards of about `shard_bytes`. One file at a time is in memory."""
    types = set(map(np.dtype, _DTYPES.values()))
    if unfit := [name for name, x in source.listed.items() if x.stored.dtype not in types or name == "__metadata__"]:
        raise popart_exception(
            f"The safetensors format cannot hold {unfit[0]!r}, which is {source.listed[unfit[0]].stored}. Drop it "
            "by renaming it to nothing, or convert to .npz instead."
        )
    shards, texts = shard_paths(path, source, shard_bytes), _header_texts(source)
    with ExitStack() as stack:  # No file is replaced until all have been written, and the index comes last.
        if _is_index(path):
            size = sum(listed.stored.nbytes for listed in source.listed.values())
            files = {name: file.name for file, names in shards.items() for name in names}
            index = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
            stack.enter_context(replacing(path, make_folders=True)).write_text(index)
        for file, names in shards.items():
            with scratch_for(stack.enter_context(replacing(file, make_folders=True))) as scratch:
                try:
                    # The library takes an array's memory as it lies, whatever its strides.
                    safetensors.numpy.save_file({x: np.asarray(source[x], order="C") for x in names}, scratch, texts)
                except safetensors.SafetensorError as error:
                    raise OSError(error) from None
            texts.pop(_OWN_KEY, None)


def _header_texts(source: Source) -> dict[str, str]:
    metadata = source.metadata
    texts = {"format": "pt"}  # transformers refuses a file that has texts, but not this one.
    if isinstance(metadata, dict):
        texts |= {key: text for key, text in metadata.items() if type(key) is type(text) is str and key != "format"}
    shapes = {name: listed.stored.shape for name, listed in source.listed.items()}
    own = encoded_listing(source.listed, None) | {"shapes": shapes} | inline(metadata)
    return texts | {_OWN_KEY: json.dumps(own, separators=(",", ":"))}


def _block_at(start: int, shape: Shape, most: int) -> tuple[slice, ...]:
    """Return the slices that select the longest run of up to `most` elements from the flat index `start`."""
    axis, step = 0, math.prod(shape[1:])
    while start % step or step > most:
        axis += 1
        step //= shape[axis]
    *outer, first = map(int, np.unravel_index(start // step, shape[: axis + 1]))
    return *(slice(index, index + 1) for index in outer), slice(first, min(shape[axis], first + most // step))


def _is_float8(stored: Stored) -> bool:
    return stored.dtype.name.startswith("float8")


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


def _read_index(path: Path) -> dict[str, Path]:
    with _parsing(path):
        files = {name: Path(file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    for file in dict.fromkeys(files.values()):
        if file.is_absolute() or ".." in file.parts or not (path.parent / file).is_file():
            raise damaged(path, f"it names the shard '{file}', which is not in its folder")
    return {name: path.parent / file for name, file in files.items()}


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (popart_exception, MemoryError):
        raise
    except Exception as error:
        raise damaged(path, f"it cannot be read as safetensors ({type(error).__name__}: {error})") from None
