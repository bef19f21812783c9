"""Writing a model one tensor at a time, so that no second copy of its weights is ever in memory."""

from __future__ import annotations

import glob
import logging
import mmap
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from ipusim.errors import popart_exception
from poprep.files.atomic import replacing, writable_path
from poprep.files.formats import format_in, other_format_error
from poprep.host.weightless import LEFT_OUT_FILE
from poprep.onnx import external, wire
from poprep.onnx.marks import BUILDER
from poprep.onnx.structure import all_tensors
from poprep.onnx.tensors import (
    as_popart_saves,
    data_size,
    element_type,
    host_dtype,
    raw_bytes,
    set_data,
    to_array,
)

GRAPH, INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER

LARGEST_MODEL = 2**31 - 1
"""Protobuf reads no more bytes than this."""
_INLINE_BYTES = 1024
"""Smaller tensors stay in the model even if it has a data file: ONNX's shape inference needs to see them."""
_LARGEST_WITHOUT_DATA = 64 << 20
"""A larger file is taken for a model that holds its own weights."""


def serialise(model: onnx.ModelProto) -> bytes:
    """The model's bytes. They hold its borrowed data too if that fits in 2 GB, and otherwise refer to its files."""
    borrowed = list(filter(external.is_borrowed, all_tensors(model)))
    if borrowed and all(external.check_present(tensor, data_size(tensor)) for tensor in borrowed):
        writer = _Writer(model, {})
        if size := writer.size_if_it_fits():
            return b"".join(writer.pieces(size))
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise popart_exception(
            "The model is over ONNX's limit of 2 GB. Save it with saveModelProto and pass the file's name, or move "
            "weights out with saveInitializersExternally."
        ) from None


def write_model(
    model: onnx.ModelProto,
    filename: str | os.PathLike[str],
    values: Mapping[str, np.ndarray] | None = None,
    is_final: bool = True,
) -> None:
    """Write the model, with `values` as initializers in place of its own, or after them if their names are new.

    Over 2 GB, the data goes to `<filename>.<8 random digits>.data`. The earlier file of that pattern is removed only
    once the model has been replaced, so a kill leaves either the old pair or the new one. `is_final` is False for a
    model that is about to be written again.
    """
    writer, path = _Writer(model, {} if values is None else values), Path(os.path.realpath(writable_path(filename)))
    _check_replaceable(writable_path(filename))
    size = writer.size_if_it_fits()
    data_file = None if size else path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    try:
        if data_file:
            writer.move_data_to(data_file, like=path)
        with replacing(filename) as temporary, temporary.open("wb") as stream:
            stream.writelines(writer.pieces(size or writer.size()))
    except BaseException:
        if data_file and data_file.exists() and not _is_named(data_file):
            data_file.unlink(missing_ok=True)
        raise
    read_by_model = {external.location(x)[0] for x in all_tensors(model) if external.is_external(x)}
    for earlier in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"):
        if earlier != data_file and str(earlier) not in read_by_model and not _is_named(earlier):
            earlier.unlink()
    if is_final:
        _warn_of_distant_data(model, path)


def _check_replaceable(path: Path) -> None:
    with suppress(OSError):
        if path.suffix.lower() != ".onnx" and (found := format_in(path)) in ("HDF5", "safetensors", "zip"):
            raise other_format_error(path, found, "ONNX")


def _is_named(data_file: Path) -> bool:
    """Tell whether a model in its folder refers to the data file. The user may have copied or renamed its model."""
    for path in data_file.parent.iterdir():
        with suppress(OSError):
            is_model = path.is_file() and path.stat().st_size <= _LARGEST_WITHOUT_DATA and format_in(path) == "ONNX"
            if is_model and os.fsencode(data_file.name) in path.read_bytes():
                return True
    return False


def save_initializers(model: onnx.ModelProto, names: Iterable[str], filename: str | os.PathLike[str]) -> None:
    """Append these initializers' data to the file, and leave references to it in the model."""
    file, initializers = writable_path(filename), {tensor.name: tensor for tensor in model.graph.initializer}
    left_out = {
        x.name for x in initializers.values() if external.is_external(x) and external.location(x)[0] == LEFT_OUT_FILE
    }
    names = [name for name in dict.fromkeys(names) if name not in left_out]
    for name in names:
        if name not in initializers:
            raise popart_exception(f"Tensor '{name}' is not an initializer, so its data cannot be saved externally.")
        if external.is_updated_in_place(initializers[name]):
            where = external.location(initializers[name])[0]
            raise popart_exception(f"Tensor '{name}' already has an external data_location: '{where}'.")
    if not file.parent.is_dir():
        raise popart_exception(f"Cannot save initializers to '{file}': its parent directory does not exist.")
    try:
        with file.open("ab") as stream:
            spans = [(stream.tell(), stream.write(raw_bytes(to_array(initializers[name])))) for name in names]
    except OSError as error:
        raise popart_exception(f"Cannot save initializers to '{file}': {error.strerror}.") from None
    for name, (offset, length) in zip(names, spans):
        external.point_to(initializers[name], os.path.expanduser(filename), offset, length)
    model.producer_name = BUILDER


def _warn_of_distant_data(model: onnx.ModelProto, path: Path) -> None:
    """A model that is opened by its name may read only data in its own folder, so say now if that will fail."""
    names = {external.location(x)[0] for x in all_tensors(model) if external.is_updated_in_place(x)}
    for name in sorted(names - {LEFT_OUT_FILE}):
        file = Path(name).resolve()
        if file != (path.parent / name).resolve() or not file.is_relative_to(path.parent):
            logging.getLogger("popart.builder").warning(
                "'%s' cannot be opened by its name, because its data file '%s' is not found within its folder. Pass "
                "the model's bytes instead, or save it beside that file. To give a session's next save a data file of "
                "its own, call updateExternallySavedTensorLocations.",
                path,
                name,
            )


class _Writer:
    """The model's bytes in protobuf's own order, as pieces. Most tensors' pieces are views of their arrays."""

    def __init__(self, model: onnx.ModelProto, values: Mapping[str, np.ndarray]) -> None:
        self._values, self._by_builder = values, model.producer_name == BUILDER
        self._around_graph, self._around_tensors = _around(model, GRAPH), _around(model.graph, INITIALIZER)
        self._tensors = list(model.graph.initializer)
        known = {tensor.name for tensor in self._tensors}
        for name in (name for name in values if name not in known):
            value = values[name]
            self._tensors.append(onnx.TensorProto(name=name, dims=value.shape, data_type=element_type(value.dtype)))
        self._moved: dict[str, bytes] = {}

    def size(self) -> int:
        """Return the number of bytes in the serialised graph."""
        return sum(map(len, self._graph()))

    def size_if_it_fits(self) -> int | None:
        if sum(data_size(x) for x in self._tensors if not external.is_updated_in_place(x)) > LARGEST_MODEL:
            return None
        size = self.size()
        return (
            size if size + sum(map(len, self._around_graph)) + len(wire.header(GRAPH, size)) <= LARGEST_MODEL else None
        )

    def pieces(self, size: int) -> Iterator[wire.Piece]:
        yield self._around_graph[0] + wire.header(GRAPH, size)
        yield from self._graph()
        yield self._around_graph[1]

    def move_data_to(self, file: Path, like: Path) -> None:
        """Write the large tensors to a data file beside the model, and refer to it from now on."""
        with replacing(file, like=like) as temporary, temporary.open("wb") as stream:
            for tensor in self._tensors:
                if data_size(tensor) >= _INLINE_BYTES and not external.is_updated_in_place(tensor):
                    stream.write(bytes(-stream.tell() % mmap.ALLOCATIONGRANULARITY))  # ONNX's advice, for mapping.
                    offset, moved = stream.tell(), external.without_data(tensor)
                    length = stream.write(raw_bytes(self._array(tensor)))
                    external.point_to(moved, file.name, offset, length, borrowed=True)
                    self._moved[tensor.name] = moved.SerializeToString()

    def _graph(self) -> Iterator[wire.Piece]:
        yield self._around_tensors[0]
        for tensor in self._tensors:
            yield from wire.framed(INITIALIZER, self._encoded(tensor))
        yield self._around_tensors[1]

    def _encoded(self, tensor: onnx.TensorProto) -> list[wire.Piece]:
        if tensor.name in self._moved:
            return [self._moved[tensor.name]]
        if external.is_updated_in_place(tensor) or not (external.is_borrowed(tensor) or tensor.name in self._values):
            return [tensor.SerializeToString()]
        array, bare = self._array(tensor), external.without_data(tensor)
        field = tensor.RAW_DATA_FIELD_NUMBER
        if self._by_builder and array.dtype == np.float32 and array.size:
            field = tensor.FLOAT_DATA_FIELD_NUMBER  # Where PopART's programs look. Packed floats are raw bytes.
        elif self._by_builder and array.dtype in (np.int32, np.float16):
            bare.ClearField("dims")
            bare.MergeFrom(as_popart_saves(array, tensor.name))
            return [bare.SerializeToString()]
        return [bare.SerializeToString(), *wire.framed(field, [raw_bytes(array)])]

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        if tensor.name not in self._values:
            return to_array(tensor)
        # Integers are widened to 64 bits again.
        return self._values[tensor.name].astype(host_dtype(tensor.data_type), copy=False).reshape(tensor.dims)


def _around(message: Any, number: int) -> tuple[bytes, bytes]:
    """The serialised fields of a model or graph before field `number`, and those after it."""
    before, after = type(message)(), type(message)()
    for field, value in message.ListFields():
        if field.number != number:
            (before if field.number < number else after).MergeFrom(type(message)(**{field.name: value}))
    for tensor in filter(external.is_borrowed, all_tensors(before) + all_tensors(after)):
        set_data(tensor, to_array(tensor))
    return before.SerializeToString(), after.SerializeToString()
