"""Reading model files."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ipusim.errors import popart_exception
from poprep.files.atomic import DamagedFileError
from poprep.host.arrays import adopted
from poprep.host.weightless import is_placeholder
from poprep.onnx import external, wire
from poprep.onnx.marks import BUILDER
from poprep.onnx.structure import all_graphs, all_tensors, sorted_nodes
from poprep.onnx.tensors import data_size, host_dtype, set_data, to_array
from poprep.onnx.writing import GRAPH, INITIALIZER, serialise

ModelSource = bytes | str | os.PathLike[str] | onnx.ModelProto

_HELD_BYTES = 4096
"""Smaller initializers, such as shapes, stay in the parsed model."""


def read_model(source: ModelSource) -> onnx.ModelProto:
    """Return a checked model that the caller may edit, from a path, serialised bytes or a ModelProto.

    An exporter's external data is read into the model, or borrowed if it is large, so that saving never overwrites it.
    A Builder's stays where it is: its user asked for a file that is updated in place.
    """
    with _opened(source) as (data, file):
        model = _checked(onnx.ModelProto.FromString(data), len(data), file)
        borrowed = list(filter(external.is_borrowed, all_tensors(model)))
        if sum(map(data_size, borrowed)) < external.LARGE_BYTES:
            for tensor in borrowed:
                _embed(tensor)
        return model


def read_apart(source: ModelSource, lazily: bool = False) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Like `read_model`, but return the large initializers as read-only arrays, and a model with no copy of them.

    `to_array` gives those same arrays for the model's tensors, for as long as the caller keeps them. With `lazily`,
    initializers in data files are not among them, and `to_array` reads each when it is asked to.
    """
    with _opened(source) as (data, file):
        arrays: dict[str, np.ndarray] = {}
        model = onnx.ModelProto.FromString(b"".join(_without_payloads(data, (GRAPH, INITIALIZER), arrays)))
        for tensor in _checked(model, len(data), file).graph.initializer:
            if not external.is_external(tensor) or tensor.name in arrays:
                continue
            if lazily:
                name, offset = external.location(tensor)
                external.borrow(tensor, Path(name).absolute(), offset, data_size(tensor))
            elif external.is_borrowed(tensor):
                external.hold(tensor, arrays.setdefault(tensor.name, adopted(to_array(tensor))))
        for tensor in filter(external.is_borrowed, all_tensors(model)[len(model.graph.initializer) :]):
            _embed(tensor)
        return model, arrays


@contextmanager
def _opened(source: ModelSource) -> Iterator[tuple[memoryview, Path | None]]:
    """Give the block the model's bytes and its file, and name the source in any error."""
    if isinstance(source, onnx.ModelProto):
        source = serialise(source)
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        raise TypeError(f"A model is a file name or the bytes of an ONNX model, not {type(source).__name__}.")
    file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        data = memoryview(_contents(file) if file else source).cast("B")  # type: ignore[arg-type]
        if bytes(data[:32]).startswith(b"version https://git-lfs"):
            raise popart_exception("It is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.")
        try:
            yield data, file
        except DecodeError:
            raise DamagedFileError(f"Its {len(data)} bytes are truncated or are not an ONNX model.") from None
    except (OSError, popart_exception) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        origin = f"'{source!s}'" if file else "of bytes"
        raise (DamagedFileError if isinstance(error, DamagedFileError) else popart_exception)(
            f"Failed to load a ModelProto from the string {origin}: {cause} Check that it is either a valid path to an "
            "existing onnx model file, or is a valid onnx ModelProto string."
        ) from None


def _contents(file: Path) -> bytes | np.ndarray:
    """A copy, since a map would kill the process if the file shrank. A large one leaves memory to the tensors."""
    return adopted(np.fromfile(file, np.uint8)) if file.stat().st_size >= external.LARGE_BYTES else file.read_bytes()


def _without_payloads(message: memoryview, path: tuple[int, ...], arrays: dict[str, np.ndarray]) -> list[wire.Piece]:
    """The pieces of a message, after the data of the large tensors at this path of fields has moved to `arrays`."""
    if not path:
        return [_held_tensor(message, arrays)]
    pieces: list[wire.Piece] = []
    for field in wire.fields(message):
        if field.number == path[0] and field.content is not None and len(field.content) >= _HELD_BYTES:
            pieces += wire.framed(field.number, _without_payloads(field.content, path[1:], arrays))
        else:
            pieces.append(field.whole)
    return pieces


def _held_tensor(message: memoryview, arrays: dict[str, np.ndarray]) -> wire.Piece:
    fields = list(wire.fields(message))
    payload = max(fields, key=lambda field: len(field.whole))
    tensor = onnx.TensorProto.FromString(b"".join(field.whole for field in fields if field is not payload))
    if external.is_external(tensor) or tensor.data_type == tensor.STRING or tensor.name in arrays:
        return message
    is_raw = payload.number == tensor.RAW_DATA_FIELD_NUMBER
    is_floats = (payload.number, tensor.data_type) == (tensor.FLOAT_DATA_FIELD_NUMBER, tensor.FLOAT)
    dtype, content = host_dtype(tensor.data_type), payload.content
    if (is_raw or is_floats) and content and len(content) == math.prod(tensor.dims) * dtype.itemsize:
        array = np.frombuffer(content, dtype).reshape(tensor.dims).copy()  # The source is unaligned, and may change.
    else:
        array = to_array(tensor := onnx.TensorProto.FromString(message))
    external.hold(tensor, arrays.setdefault(tensor.name, array))
    return tensor.SerializeToString()


def _checked(model: onnx.ModelProto, size: int, file: Path | None) -> onnx.ModelProto:
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not model.HasField("graph") or not model.opset_import:
        missing = "opsets" if model.HasField("graph") else "graph"
        raise DamagedFileError(f"Its {size} bytes hold no {missing}: it is truncated or is not an ONNX model.")
    for graph in all_graphs(model.graph):
        sorted_nodes(graph.node)
    resolve = cache(Path.resolve)  # Thousands of tensors may name one file.
    for tensor in all_tensors(model):
        if external.is_external(tensor) and not external.is_held(tensor):
            _locate(tensor, file, resolve, in_place=model.producer_name == BUILDER and not external.is_borrowed(tensor))
    return model


def _locate(tensor: onnx.TensorProto, file: Path | None, resolve: Callable[[Path], Path], in_place: bool) -> None:
    name, offset = external.location(tensor)
    if file is None and (in_place or Path(name).is_absolute()):
        return  # Bytes have no folder, and the program itself chose these paths.
    folder = resolve(file.parent if file else Path())
    # Download caches link both the model and its data into a folder of blobs.
    folders = [folder, resolve(file).parent] if file else [folder]
    target = resolve(folder / name)
    if not any(map(target.is_relative_to, folders)):
        raise popart_exception(
            f"The external data of tensor '{tensor.name}', '{name}', lies outside the model's folder, '{folder}'. "
            "Keep a model and its data files together."
        )
    external.check_present(tensor, data_size(tensor), folder)
    if not in_place:
        external.borrow(tensor, target, offset, data_size(tensor))
    elif target != resolve(Path(name)):
        external.point_to(tensor, str(target), offset, data_size(tensor))


def _embed(tensor: onnx.TensorProto) -> None:
    if not is_placeholder(array := to_array(tensor)):
        set_data(tensor, array)
