"""Initializers whose data is left out of a model that is built for a report alone."""

from __future__ import annotations

import numpy as np
import onnx

from poprep.host.weightless import FEWEST_LEFT_OUT, LEFT_OUT_FILE, is_weightless
from poprep.onnx import external
from poprep.onnx.tensors import element_type, in_typed_field


def initializer_of(array: np.ndarray) -> onnx.TensorProto:
    """Return a tensor with the array's data. Without weights, a large one points to a file that does not exist.

    Integers are kept, because their values may decide shapes.
    """
    if not is_weightless() or array.size < FEWEST_LEFT_OUT or array.dtype.kind in "iub":
        return in_typed_field(array)
    tensor = onnx.TensorProto(dims=array.shape, data_type=element_type(array.dtype))
    external.point_to(tensor, LEFT_OUT_FILE, 0, array.nbytes)
    return tensor
