"""Reading and writing model files."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from ipusim.errors import popart_exception
from poprep.files import replacing
from poprep.onnx import external
from poprep.onnx.marks import BUILDER
from poprep.onnx.structure import all_graphs, all_tensors, sorted_nodes
from poprep.onnx.tensors import from_array, host_dtype

ModelSource = bytes | str | os.PathLike[str] | onnx.ModelProto


def read_model(source: ModelSource) -> onnx.ModelProto:
    """Return a checked model of the caller's own, from a path, serialised bytes or a ModelProto.

    The external data of an exporter's file is read into the model, so that saving weights never overwrites it.
    A Builder's stays where it is: its user asked for a file that is updated in place.
    """
    if isinstance(source, onnx.ModelProto):
        source = serialise(source)
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        raise TypeError(f"A model is a file name or the bytes of an ONNX model, not {type(source).__name__}.")
    file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        model = _parse(file.read_bytes() if file else bytes(source))  # type: ignore[arg-type]
        for graph in all_graphs(model.graph):
            sorted_nodes(graph.node)
        for tensor in filter(external.is_external, all_tensors(model.graph)):
            _locate(tensor, file, in_place=model.producer_name == BUILDER)
    except (OSError, popart_exception) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        origin = f"the file '{source!s}'" if file else "the given bytes"
        raise popart_exception(f"Failed to load a ModelProto from {origin}: {cause}") from None
    return model


def serialise(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise popart_exception(
            "The model is over ONNX's limit of 2 GB. Move weights out with saveInitializersExternally."
        ) from None


def write_model(model: onnx.ModelProto, filename: str | os.PathLike[str]) -> None:
    data = serialise(model)
    with replacing(filename) as temporary:
        temporary.write_bytes(data)


def _parse(data: bytes) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise popart_exception("It is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise popart_exception(f"Its {len(data)} bytes are truncated or are not an ONNX model.") from None
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not model.HasField("graph") or not model.opset_import:
        missing = "opsets" if model.HasField("graph") else "graph"
        raise popart_exception(f"Its {len(data)} bytes hold no {missing}: it is truncated or is not an ONNX model.")
    return model


def _locate(tensor: onnx.TensorProto, file: Path | None, in_place: bool) -> None:
    name, offset = external.location(tensor)
    if file is None and (in_place or Path(name).is_absolute()):
        return  # Bytes have no folder, and the program itself chose these paths.
    folder = (file.parent if file else Path()).resolve()
    # Download caches link both the model and its data into a folder of blobs.
    folders = [folder, file.resolve().parent] if file else [folder]
    target = (folder / name).resolve()
    if not any(map(target.is_relative_to, folders)):
        raise popart_exception(
            f"The external data of tensor '{tensor.name}', '{name}', lies outside the model's folder, '{folder}'. "
            "Keep a model and its data files together."
        )
    data = external.read(tensor, host_dtype(tensor.data_type), folder)
    if not in_place:
        tensor.CopyFrom(from_array(data, tensor.name))
    elif target != Path(name).resolve():
        external.point_to(tensor, str(target), offset, data.nbytes)
