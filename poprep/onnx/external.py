"""Tensor data that is kept in a file beside the model."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from ipusim.errors import popart_exception
from poprep.onnx.marks import BUILDER


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def location(tensor: onnx.TensorProto) -> tuple[str, int]:
    """The file, which is relative to the working directory unless absolute, and the offset in it."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset = entries.get("offset", "0")
    if not entries.get("location") or not offset.isdecimal():
        raise popart_exception(f"The external data of '{tensor.name}' needs a location and an offset, not {entries}.")
    return entries["location"], int(offset)


def point_to(tensor: onnx.TensorProto, file: str, offset: int, length: int) -> None:
    """Drop the data that the tensor holds, and say where it is instead."""
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": file, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def read(tensor: onnx.TensorProto, dtype: np.dtype, folder: Path = Path()) -> np.ndarray:
    name, offset = location(tensor)
    file, count = folder / name, math.prod(tensor.dims)
    if not file.is_file():
        raise popart_exception(
            f"The data of tensor '{tensor.name}' should be stored in {file}, but it doesn't exist or is not "
            "accessible. Keep a model and its data files together."
        )
    end, size = offset + count * dtype.itemsize, file.stat().st_size
    if end > size:
        raise popart_exception(
            f"'{file}' is truncated: it has {size} bytes, but tensor '{tensor.name}' lies at {offset} to {end}."
        )
    return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)


def save_initializers(model: onnx.ModelProto, names: Iterable[str], filename: str | os.PathLike[str]) -> None:
    """Append these initializers' data to the file, and leave references to it in the model."""
    file, initializers = Path(filename), {tensor.name: tensor for tensor in model.graph.initializer}
    names = list(dict.fromkeys(names))
    for name in names:
        if name not in initializers:
            raise popart_exception(f"Tensor '{name}' is not an initializer, so its data cannot be saved externally.")
        if is_external(initializers[name]):
            where = location(initializers[name])[0]
            raise popart_exception(f"Tensor '{name}' already has an external data_location: '{where}'.")
    if not file.parent.is_dir():
        raise popart_exception(f"Cannot save initializers to '{file}': its parent directory does not exist.")
    try:
        with file.open("ab") as stream:
            spans = [
                (stream.tell(), stream.write(onnx.numpy_helper.to_array(initializers[n]).tobytes())) for n in names
            ]
    except OSError as error:
        raise popart_exception(f"Cannot save initializers to '{file}': {error.strerror}.") from None
    for name, (offset, length) in zip(names, spans):
        point_to(initializers[name], os.fspath(filename), offset, length)
    model.producer_name = BUILDER
