"""Helpers for code that makes ops."""

from __future__ import annotations

import operator

from popxl.checks import check_in_graph, check_tensor_ipu_and_tile_set
from popxl.errors import OpError
from popxl.tensor import Tensor

__all__ = ["check_in_graph", "check_tensor_ipu_and_tile_set", "convert_optional_float", "handle_negative_axis"]


def handle_negative_axis(t: Tensor, axis: int) -> int:
    """Count `axis` from the front, and refuse one that `t` does not have."""
    if not -t.rank <= operator.index(axis) < t.rank:
        remedy = f"use one from {-t.rank} to {t.rank - 1}" if t.rank else "a scalar has no axes"
        raise OpError(f"Axis {axis} is out of range for {t!r}: {remedy}.")
    return operator.index(axis) % t.rank


def convert_optional_float(v: float | None) -> float | None:
    """Return `v` as a float, or None if it is None."""
    return None if v is None else float(v)
