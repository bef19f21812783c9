"""Padding a tensor's axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ipusim.formats import round_to
from ipusim.ops.gather import Gather
from ipusim.ops.slicing import UpdateSlice, trim
from ipusim.types import FLOAT32, HALVES, INT32, check
from ipusim.value import Value, constant, full

MODES = ("constant", "edge", "reflect", "wrap")


def pad(x: Value, widths: Sequence[tuple[int, int]], mode: str = "constant", value: float = 0) -> Value:
    """Pad as `np.pad` does, with `(before, after)` for each axis. A negative width crops."""
    check(mode in MODES, f"Unknown padding mode '{mode}'. Use one of {', '.join(MODES)}.")
    check(len(widths) == x.rank, f"Expected widths for each axis of {x.type}, but got {len(widths)} pairs.")
    added = []
    for axis, (before, after) in enumerate(widths):
        length, start, stop = before + x.shape[axis] + after, max(-before, 0), x.shape[axis] - max(-after, 0)
        check(length >= 0, f"The widths {before} and {after} crop more than all of axis {axis} of {x.type}.")
        # A crop that passes the whole axis takes the rest from the padding on the other side.
        x = trim(x, axis, start, stop) if start < stop else trim(x, axis, 0, 0)
        added.append((max(before, 0), max(after, 0)) if start < stop else (length, 0))
    if mode == "constant":
        return _surround(x, added, value) if any(map(any, added)) else x
    for axis, pair in enumerate(added):
        if any(pair):
            check(x.shape[axis], f"Axis {axis} of {x.type} is empty, so only a constant can pad it.")
            x = Gather(axis)(x, constant(np.pad(np.arange(x.shape[axis], dtype=INT32), pair, cast(Any, mode))))
    return x


def _surround(x: Value, widths: Sequence[tuple[int, int]], value: float) -> Value:
    shape = tuple(before + length + after for length, (before, after) in zip(x.shape, widths))
    spans = tuple((before, before + length, 1) for length, (before, _) in zip(x.shape, widths))
    if x.dtype in HALVES:  # Neither op below rounds.
        value = round_to(np.array([value], FLOAT32), x.dtype).item()
    return UpdateSlice(spans)(full(shape, x.dtype, value), x)
