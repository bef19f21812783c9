"""Changing one element type into another throughout a model."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx

from ipusim.types import is_float
from poprep.onnx.structure import all_attributes, all_graphs
from poprep.onnx.tensors import host_dtype, in_typed_field, narrowed, to_array


def retype(model: onnx.ModelProto, old: int, new: int, clip: bool = False) -> None:
    """Convert values, declarations and the ops that name the type. Floats too large for `new` become its largest."""
    for inner in all_graphs(model):
        for value in (*inner.input, *inner.output, *inner.value_info):
            if value.type.tensor_type.elem_type == old:
                value.type.tensor_type.elem_type = new
        for tensor in inner.initializer:
            if tensor.data_type == old:
                tensor.CopyFrom(in_typed_field(_converted(tensor, new, clip), tensor.name))
    for attribute in all_attributes(model):
        if attribute.name in ("to", "dtype") and attribute.i == old:
            attribute.i = new
        elif attribute.HasField("t") and attribute.t.data_type == old:
            attribute.t.CopyFrom(in_typed_field(_converted(attribute.t, new, clip), attribute.t.name))


def _converted(tensor: onnx.TensorProto, new: int, clip: bool) -> np.ndarray:
    data, dtype = to_array(tensor), host_dtype(new)
    if not is_float(dtype):
        return narrowed(data, tensor.name, saturate=clip).astype(dtype)
    if data.itemsize > dtype.itemsize:
        largest = float(ml_dtypes.finfo(dtype).max)
        data = np.where(np.isfinite(data), np.clip(data, -largest, largest), data)
    return data.astype(dtype)
