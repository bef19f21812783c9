"""Finding the constants that an exporter has stored as initializers, where training would change them."""

from __future__ import annotations

import numpy as np

from ipusim.graph import Tensor
from ipusim.types import is_float

_MASKED = 1e4
"""Added to a score, this is enough to remove it from a softmax. No trained weight is as large."""


def likely_constant(tensor: Tensor) -> str | None:
    """Say what a trainable initializer looks like, if that is not a weight."""
    data = tensor.data
    if tensor.variable is None or data is None or not is_float(tensor.dtype) or not tensor.consumers or not data.size:
        return None
    if tensor.id.endswith(("weight", "bias", "running_mean", "running_var")):  # PyTorch's names for its own.
        return None
    low, high = float(data.min()), float(data.max())
    if data.size == 1:
        return f"the single number {low:g}"
    if low <= -_MASKED or ((low, high) == (0, 1) and np.isin(data, (0, 1)).all()):
        return "a mask"
    return None
