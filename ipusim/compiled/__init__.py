"""The loops that NumPy cannot make fast, built with LLVM when a program first needs them.

They run without the GIL. Each spells out its order of operations, so neither the number of rows nor the cut between
threads changes a bit. Importing a module of this package loads LLVM, which small programs are spared.
"""

from __future__ import annotations

import math

import numpy as np

from ipusim.formats import carrier
from ipusim.types import FLOAT32, Shape

FEWEST_ELEMENTS = 1 << 14
"""Of one replica's tensor, for a formula to repay the tens of milliseconds that compiling it takes."""
SHORTEST_LINE = 16
THREADED_ELEMENTS = 1 << 18
"""Of all rows together, for a formula to repay waking other threads."""


def suits_lines(shape: Shape, dtype: np.dtype, length: int) -> bool:
    """Tell whether to compile a formula for one replica's tensor, whose lines have `length`."""
    return length >= SHORTEST_LINE and math.prod(shape) >= FEWEST_ELEMENTS and carrier(dtype) == FLOAT32
