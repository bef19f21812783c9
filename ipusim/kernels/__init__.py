"""How ops are computed fast: loops built with LLVM, and the algorithms on top. `ipusim.ops` says what ops mean.

Compiled loops run without the GIL. Each spells out its order of operations, so neither the number of rows nor the split
between threads changes a bit. LLVM is loaded when a program first calls one, so small programs never pay for it.
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ipusim.types import FLOAT32, Shape, carrier
from poprep_collectives.lazy import lazy_exports

if TYPE_CHECKING:
    from ipusim.kernels.copies import copied
    from ipusim.kernels.formulas import assign, evaluate, for_each_line
    from ipusim.kernels.lanewise import multiply_lanes
    from ipusim.kernels.packing import from_carrier, widened
    from ipusim.kernels.products import multiplier, multiply
    from ipusim.kernels.rounding import rounded
    from ipusim.kernels.routines import Routine
    from ipusim.kernels.scattering import add_to_lines
    from ipusim.kernels.sparse_sums import sparse_sum
    from ipusim.kernels.term_tables import is_exact, write_each, write_sum
else:
    __getattr__, __dir__, _ = lazy_exports(
        __name__,
        {
            ".copies": "copied",
            ".formulas": "assign evaluate for_each_line",
            ".lanewise": "multiply_lanes",
            ".packing": "from_carrier widened",
            ".products": "multiplier multiply",
            ".rounding": "rounded",
            ".routines": "Routine",
            ".scattering": "add_to_lines",
            ".sparse_sums": "sparse_sum",
            ".term_tables": "is_exact write_each write_sum",
        },
    )

FEWEST_ELEMENTS = 1 << 12
"""Compiling takes tens of milliseconds. Until a routine holds it, a smaller copy or chain runs in NumPy."""
_FEWEST_IN_LINES = 1 << 10  # NumPy would round differently, so this work cannot wait.
SHORTEST_LINE = 16
DEPTH = 256
"""A product adds its terms in runs of this many: enough to repay storing a tile, and few enough to round well."""
THREADED_ELEMENTS = 1 << 18
"""Wake other threads only for a formula over at least this many elements, all rows together."""

current_recording: ContextVar[Any] = ContextVar("recording", default=None)
"""What `calls.recording` is collecting on this thread. It lives here so that asking for it does not load LLVM."""


def suits_lines(shape: Shape, dtype: np.dtype, length: int) -> bool:
    """Tell whether to compile a formula for one replica's tensor, whose lines have `length`."""
    return length >= SHORTEST_LINE and math.prod(shape) >= _FEWEST_IN_LINES and carrier(dtype) == FLOAT32


def can_copy(shape: Shape, dtype: np.dtype, is_strided: bool = False) -> bool:
    """Tell whether a routine may hold a copy of one replica's tensor. A kernel is slow on strided elements."""
    return carrier(dtype) == FLOAT32 and 0 < math.prod(shape) < (FEWEST_ELEMENTS if is_strided else math.inf)


def copies_now(shape: Shape, dtype: np.dtype, length: int) -> bool:
    """NumPy copies the same bits, so outside a recording only a large copy goes to a kernel."""
    return bool(current_recording.get()) or (math.prod(shape) >= FEWEST_ELEMENTS and suits_lines(shape, dtype, length))


def constant(values: ArrayLike) -> np.ndarray:
    """Return a float32 copy that a `Routine` may keep, and use in every replay."""
    array = np.array(values, FLOAT32, order="C")
    array.flags.writeable = False
    return array
