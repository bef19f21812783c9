"""Comparing a model's results on a device with those on a CPU."""

from __future__ import annotations

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """Tell whether two tensors, or two nestings of tensors in tuples and lists, have the same form and close values."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and ref.shape == other.shape and torch.allclose(other.to(ref.dtype), ref)
    if not isinstance(ref, tuple | list):
        raise AssertionError(f"allclose compares tensors, tuples and lists, not {type(ref).__name__}.")
    is_alike = isinstance(other, tuple if isinstance(ref, tuple) else list) and len(ref) == len(other)
    return is_alike and all(map(allclose, ref, other))
