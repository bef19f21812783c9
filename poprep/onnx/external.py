"""Tensors whose data is not in the parsed model. There are three kinds.

- **Updated in place:** in a file that `saveInitializersExternally` wrote. Saving the model rewrites that file.
- **Borrowed:** in an exporter's file, which is only ever read, and must not change meanwhile.
- **Held:** in an array that a session keeps, so that the parsed model does not hold a second copy.

Data is copied out of its file, and not mapped: a map shows later writes, and kills the process if the file shrinks.
"""

from __future__ import annotations

import math
import mmap
import os
import secrets
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import onnx

from ipusim.errors import popart_exception
from poprep.files.atomic import DamagedFileError
from poprep.host.arrays import adopted
from poprep.host.weightless import is_weightless, placeholder

LARGE_BYTES = 128 << 20
"""What is read from a file of this size rests in the host's temporary files, rather than in memory or in the model."""

_BORROWED = "poprep.borrowed"
_held: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
_maps: WeakValueDictionary[tuple[int, ...], mmap.mmap] = WeakValueDictionary()
"""One map for each file, because every map keeps a file descriptor open."""


def is_external(tensor: onnx.TensorProto) -> bool:
    """Tell whether the tensor's data is outside the parsed model."""
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def is_borrowed(tensor: onnx.TensorProto) -> bool:
    """Tell whether the tensor is borrowed or held. Saving the model copies such data, and leaves its source alone."""
    return is_external(tensor) and any(entry.key == _BORROWED for entry in tensor.metadata_props)


def is_held(tensor: onnx.TensorProto) -> bool:
    """Tell whether the tensor's data is an array that was given to `hold`."""
    return is_external(tensor) and location(tensor)[0] in _held


def is_updated_in_place(tensor: onnx.TensorProto) -> bool:
    """Tell whether saving the model rewrites the tensor in its data file."""
    return is_external(tensor) and not is_borrowed(tensor)


def location(tensor: onnx.TensorProto) -> tuple[str, int]:
    """The file, which is relative to the working directory unless absolute, and the offset in it."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset = entries.get("offset", "0")
    if not entries.get("location") or not offset.isdecimal():
        raise popart_exception(f"The external data of '{tensor.name}' needs a location and an offset, not {entries}.")
    return entries["location"], int(offset)


def without_data(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """A copy of the tensor's name, type, shape and metadata."""
    marks = [entry for entry in tensor.metadata_props if entry.key != _BORROWED]
    name, doc = tensor.name or None, tensor.doc_string or None
    return onnx.TensorProto(
        name=name, dims=tensor.dims, data_type=tensor.data_type, doc_string=doc, metadata_props=marks
    )


def point_to(tensor: onnx.TensorProto, file: str, offset: int, length: int, borrowed: bool = False) -> None:
    """Drop the data that the tensor holds, and say where it is instead."""
    tensor.CopyFrom(without_data(tensor))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": file, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    if borrowed:
        tensor.metadata_props.add(key=_BORROWED)


def borrow(tensor: onnx.TensorProto, file: Path, offset: int, length: int) -> None:
    """Refer to data in `file` as it is now. `read` refuses it once the file has changed."""
    point_to(tensor, str(file), offset, length, borrowed=True)
    if file.is_file():
        tensor.metadata_props[-1].value = _stamp(file.stat())


def hold(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    """Make `array` the tensor's data, and read-only. The caller must keep the array alive."""
    key = f"#{secrets.token_hex(8)}"  # ONNX's own tools also start a location in memory with "#".
    array.flags.writeable = False
    _held[key] = array
    point_to(tensor, key, 0, array.nbytes, borrowed=True)


def read(tensor: onnx.TensorProto, dtype: np.dtype, folder: Path = Path()) -> np.ndarray:
    """The data of an external tensor, which may be read-only. A file that is absent or too short is refused."""
    name, offset = location(tensor)
    if (held := _held.get(name)) is not None:
        return held
    file, shape = folder / name, tuple(tensor.dims)
    if not check_present(tensor, math.prod(shape) * dtype.itemsize, folder):
        return placeholder(shape, dtype)
    with file.open("rb") as stream:
        status = os.fstat(stream.fileno())
        is_large = status.st_size >= LARGE_BYTES
        if is_large and is_weightless():  # Such a session never runs, and must not take the time or room of a copy.
            return np.ndarray(shape, dtype, _mapped(file), offset)
        array = np.fromfile(stream, dtype, math.prod(shape), offset=offset)
        stamps = {_stamp(status), _stamp(os.fstat(stream.fileno()))}
    stamps.update(entry.value for entry in tensor.metadata_props if entry.key == _BORROWED and entry.value)
    if len(stamps) > 1 or array.size < math.prod(shape):
        raise popart_exception(
            f"'{file}', which holds the data of tensor '{tensor.name}', has changed since its model was opened. Open "
            "the model again."
        )
    return adopted(array.reshape(shape)) if is_large and not is_borrowed(tensor) else array.reshape(shape)


def check_present(tensor: onnx.TensorProto, length: int, folder: Path = Path()) -> bool:
    """Refuse a data file that is absent or too short, without reading it. Without weights, return False instead."""
    name, offset = location(tensor)
    file, end = folder / name, offset + length
    size = file.stat().st_size if file.is_file() else None
    if name in _held or (size is not None and end <= size):
        return True
    if is_weightless():
        return False
    if size is None:
        raise DamagedFileError(
            f"The data of tensor '{tensor.name}' should be stored in {file}, but it doesn't exist or is not "
            "accessible. Keep a model and its data files together."
        )
    raise DamagedFileError(
        f"'{file}' is truncated: it has {size} bytes, but tensor '{tensor.name}' lies at {offset} to {end}."
    )


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


def _mapped(file: Path) -> mmap.mmap:
    with file.open("rb") as stream:
        status = os.fstat(stream.fileno())
        key = status.st_dev, status.st_ino, status.st_size
        return _maps.get(key) or _maps.setdefault(key, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
