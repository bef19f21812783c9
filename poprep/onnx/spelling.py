"""How PopART spells types, shapes and ops in the error messages that programs match."""

from __future__ import annotations

from typing import cast

import numpy as np
import onnx

from ipusim.graph import Tensor
from ipusim.types import Shape, TensorType
from ipusim.value import Value
from poprep.onnx.registry import ONNX, OnnxNode


def type_name(dtype: np.dtype) -> str:
    """Such as `FLOAT`."""
    return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def shape_text(shape: Shape) -> str:
    """Such as `[2 3]`."""
    return f"[{' '.join(map(str, shape))}]"


def type_text(type: TensorType) -> str:
    """Such as `FLOAT   [2 3]`."""
    return f"{type_name(type.dtype):8}{shape_text(type.shape)}"


def tensor_id(x: Value) -> str:
    """The tensor's name in the model."""
    return cast(Tensor, x).id


def versioned_type(node: OnnxNode) -> str:
    """For an op of the default domain: its type, and the opset that last changed it."""
    return f"{ONNX}.{node.op_type}:{onnx.defs.get_schema(node.op_type, node.opset).since_version}"
