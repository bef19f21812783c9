"""Building a model for a report alone, with no memory spent on its weights.

While this mode is on, a variable is given a placeholder of its shape and dtype in place of its data, and a session
that is made cannot run. `poprep report -- COMMAND` turns it on for a whole process.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ipusim.arrays import owner_of
from ipusim.errors import popart_exception

REQUEST_VARIABLE = "POPREP_REPORT_REQUEST"
"""`poprep report` sets it for the program that it starts, to the folder through which they communicate."""
LEFT_OUT_FILE = "(left out of a model that was built for a report)"
"""Where an ONNX model says that the data of its weights is."""

FEWEST_LEFT_OUT = 4096
"""Tensors with fewer elements keep their values, which may decide shapes."""

_ZEROS = bytes(16)
_open_blocks = 0


@contextmanager
def without_weights() -> Iterator[None]:
    """Build models and sessions in this block without holding their weights, to pass them to `poprep.report`.

    An ONNX model's external data may be absent, a PyTorch model may be on the meta device, and variables keep only
    their shape and dtype. A session that was made in the block refuses to run or to be saved. The setting applies to
    all threads.
    """
    global _open_blocks
    _open_blocks += 1
    try:
        yield
    finally:
        _open_blocks -= 1


def is_weightless() -> bool:
    """Tell whether weights are being left out."""
    return _open_blocks > 0 or is_requested()


def is_requested() -> bool:
    """Tell whether `poprep report` started this process."""
    return REQUEST_VARIABLE in os.environ


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return a read-only array of zeros that takes no memory."""
    return np.ndarray(tuple(shape), dtype, _ZEROS, strides=(0,) * len(shape))


def is_placeholder(array: np.ndarray) -> bool:
    """Tell whether this is a placeholder or a view of one."""
    return owner_of(array).base is _ZEROS


def refuse(action: str) -> NoReturn:
    """Raise the error for a session without weights that is asked to `action`, such as "run" or "save"."""
    raise popart_exception(
        f"Cannot {action} this session: it or its model was made inside poprep.without_weights(), so it has the "
        "shapes of its weights but not their values. It serves poprep.report alone. Build the model and the session "
        "again outside that block."
    )
