"""What both an Op and a Value need in order to add an op: the ops by name, and the thing that is being built."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from ipusim.op import Op
    from ipusim.value import Value

OPS: dict[str, type[Op]] = {}
"""Every op class by name. An executable file stores an op as its name and attributes."""


class Emitter(Protocol):
    """Something being built out of ops: a Graph, or a region of a Program."""

    def emit(self, op: Op, inputs: Sequence[Any]) -> tuple[Value, ...]: ...

    def constant(self, data: np.ndarray) -> Value: ...


_emitter: ContextVar[Emitter] = ContextVar("emitter")


def current_emitter() -> Emitter:
    return _emitter.get()


@contextmanager
def emitting(emitter: Any) -> Iterator[Any]:
    """Send the ops that are called inside the block to `emitter`."""
    token = _emitter.set(emitter)
    try:
        yield emitter
    finally:
        _emitter.reset(token)
