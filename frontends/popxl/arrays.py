"""Reading PyTorch's tensors without importing PyTorch, which takes seconds."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ipusim.types import BFLOAT16


def is_torch_tensor(x: Any) -> bool:
    """Tell whether `x` is a `torch.Tensor`. A program that has one has imported PyTorch itself."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(x: Any) -> np.ndarray:
    """Like `np.asarray`, but also for PyTorch tensors that need a gradient or are bfloat16."""
    if not is_torch_tensor(x):
        return np.asarray(x)
    if str(getattr(x, "dtype", "")) == "torch.bfloat16":
        return x.detach().view(sys.modules["torch"].int16).numpy().view(BFLOAT16)
    return np.asarray(x.detach())
