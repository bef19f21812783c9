"""ONNX's tensors and element types as NumPy's."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.types import FLOAT8_143, FLOAT8_152, TensorType
from poprep.host.weightless import is_placeholder, placeholder
from poprep.onnx import external, wire

_NARROWED = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}
_FLOAT8_FIELDS: dict[Any, np.dtype] = {("float8_143",): FLOAT8_143, ("float8_152",): FLOAT8_152}
_PACKED_BITS = {
    number: int(width[1])
    for name, number in onnx.TensorProto.DataType.items()
    if (width := re.fullmatch(r"(?:U?INT|FLOAT)([246])(?:E\w+)?", name))
}
"""Types whose elements share bytes in a file. NumPy gives each element a byte."""
_SENTINEL = 2**62
"""Exporters write "to the end" as the largest or smallest 64-bit integer, give or take one."""


def host_dtype(element_type: int) -> np.dtype:
    """Return the NumPy type for a number of `onnx.TensorProto.DataType`."""
    if not element_type or element_type not in onnx.TensorProto.DataType.values():
        raise popart_exception(f"{element_type} is not the number of an ONNX element type: see onnx.TensorProto.")
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def element_type(dtype: np.dtype) -> int:
    """Return the number of `onnx.TensorProto.DataType` for a NumPy type."""
    try:
        return onnx.helper.np_dtype_to_tensor_dtype(_FLOAT8_FIELDS.get(dtype.names, dtype.newbyteorder("=")))
    except (KeyError, ValueError):
        raise popart_exception(f"ONNX has no element type for NumPy's {dtype}. Cast the array first.") from None


def device_dtype(dtype: np.dtype) -> np.dtype:
    """Return the type in which `dtype` is computed. An IPU has no 64-bit integers, so those become 32-bit."""
    return _NARROWED.get(dtype, dtype)


def narrowed(array: np.ndarray, name: str, saturate: bool = False) -> np.ndarray:
    """Return `array` in its device type. Values that do not fit are refused, except for sentinels or to `saturate`."""
    dtype = device_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    if is_placeholder(array):
        return placeholder(array.shape, dtype)
    limits = np.iinfo(dtype)
    clipped = np.asarray(np.clip(array, limits.min, limits.max))
    lost = array[clipped != array]
    lost = lost[np.abs(lost.astype(float)) < _SENTINEL]
    if lost.size and not saturate:
        raise popart_exception(
            f"The {array.dtype.name} tensor '{name}' holds {lost[0]}, but an IPU computes it in {dtype.name}, which "
            f"holds {limits.min} to {limits.max}. Use smaller values, or clip them with convertINT64ToINT32(True)."
        )
    return clipped.astype(dtype)


def to_array(tensor: onnx.TensorProto) -> np.ndarray:
    """The tensor's values, wherever they are stored. The array may be read-only."""
    if external.is_external(tensor):
        if tensor.data_type not in _PACKED_BITS or external.is_held(tensor):
            return external.read(tensor, host_dtype(tensor.data_type))
        packed = onnx.TensorProto(name=tensor.name, dims=[data_size(tensor)], external_data=tensor.external_data)
        packed.metadata_props.extend(tensor.metadata_props)
        tensor = external.without_data(tensor)
        tensor.raw_data = external.read(packed, np.dtype(np.uint8)).tobytes()
    size = math.prod(tensor.dims)
    is_paired = tensor.data_type == onnx.TensorProto.FLOAT16 and size > len(tensor.int32_data) == (size + 1) // 2
    if is_paired and not tensor.HasField("raw_data"):  # As in the files that PopART itself wrote.
        return np.array(tensor.int32_data, "<i4").view("<f2")[:size].reshape(tensor.dims)
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise popart_exception(f"The data of tensor '{tensor.name}' does not match its type: {error}.") from None


def data_size(tensor: onnx.TensorProto) -> int:
    """The bytes that the tensor's values take as raw data."""
    bits = _PACKED_BITS.get(tensor.data_type) or 8 * host_dtype(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The array as ONNX's raw data, if possible without a copy."""
    if element_type(array.dtype) in _PACKED_BITS:
        return memoryview(from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def set_data(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    """Store `array`, which has the tensor's type and shape, in the tensor. Its name and metadata stay."""
    tensor.CopyFrom(external.without_data(tensor))
    tensor.raw_data = bytes(raw_bytes(array))


def from_array(array: np.ndarray, name: str = "") -> onnx.TensorProto:
    """Return a tensor that holds the array as raw data. PopXL's structured float8 types are accepted too."""
    dtype = host_dtype(element_type(array.dtype))
    return onnx.numpy_helper.from_array(array.view(dtype) if array.dtype.names else array.astype(dtype), name)


def in_typed_field(array: np.ndarray, name: str = "") -> onnx.TensorProto:
    """Like `from_array`, for programs that read `float_data` and `int32_data`, where PopART puts these types."""
    tensor = from_array(array, name)
    if array.size and array.dtype == np.float32:
        # Packed floats are raw bytes under another tag. A list of Python floats would take eight times the memory.
        packed = b"".join(wire.framed(tensor.FLOAT_DATA_FIELD_NUMBER, [tensor.raw_data]))
        tensor.ClearField("raw_data")
        tensor.MergeFromString(packed)
    elif array.dtype == np.int32:
        tensor.ClearField("raw_data")
        tensor.int32_data.extend(array.reshape(-1).tolist())
    return tensor


def as_popart_saves(array: np.ndarray, name: str) -> onnx.TensorProto:
    """PopART's programs read float16 weights in pairs from `int32_data`. ONNX's tools prefer `raw_data`: fill both."""
    tensor = in_typed_field(array, name)
    if array.dtype == np.float16:
        tensor.int32_data.extend(np.frombuffer(tensor.raw_data + bytes(array.size % 2 * 2), "<i4").tolist())
    return tensor


def type_proto(type: TensorType) -> onnx.TypeProto:
    """Return ONNX's form of a type."""
    return onnx.helper.make_tensor_type_proto(element_type(type.dtype), type.shape)


def static_type(proto: onnx.TypeProto) -> TensorType | None:
    """Return the declared type, or None unless the element type and every length are known."""
    declared = proto.tensor_type
    if not declared.elem_type or not declared.HasField("shape"):
        return None
    lengths = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in declared.shape.dim]
    return None if min(lengths, default=0) < 0 else TensorType(lengths, host_dtype(declared.elem_type))


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """Return the attribute as a Python value: strings are decoded, lists are tuples and tensors are arrays."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(convert, value))
        if isinstance(value, onnx.TensorProto):
            return to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return convert(onnx.helper.get_attribute_value(attribute))
