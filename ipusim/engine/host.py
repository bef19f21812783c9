"""Streams between the host and the replicas of this rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from ipusim.engine.rows import Rows
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.ops.transfer import HostLoad, HostStore
from ipusim.types import carrier

# Inputs up to this size are compared across replicas: a learning rate that counted as different on each replica
# would unshare every weight.
_COMPARED_ELEMENTS = 64


class HostIO(Protocol):
    ordered: bool
    """Transfers must happen in program order, for all replicas at once."""
    shared: frozenset[str]
    """The streams on which replicas are known to get equal data at equal cursors."""

    def load(self, stream: str, cursor: Rows, team: Team) -> np.ndarray:
        """Return one row for everyone, or one each."""

    def store(self, stream: str, cursor: Rows, value: Rows, team: Team) -> None: ...


class ArrayIO:
    """The caller's own arrays, each (transfers, this rank's replicas, ...). An input may have 1 for the replicas."""

    ordered = False

    def __init__(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        self.inputs = {name: merge_equal_replicas(array) for name, array in inputs.items()}
        self.outputs = outputs
        self.shared = frozenset(name for name, array in self.inputs.items() if array.shape[1] == 1)

    def load(self, stream: str, cursor: Rows, team: Team) -> np.ndarray:
        array, shared = self.inputs[stream], stream in self.shared
        if cursor.sharing.count == 1:
            return array[cursor.data[0] % len(array), slice(None) if shared else team.selector]
        return array[cursor.per_replica() % len(array), 0 if shared else team.positions]

    def store(self, stream: str, cursor: Rows, value: Rows, team: Team) -> None:
        if (array := self.outputs.get(stream)) is None:
            return
        if cursor.sharing.count == 1:
            array[cursor.data[0] % len(array), team.selector] = value.aligned(team.distinct)
        else:
            array[cursor.per_replica() % len(array), team.positions] = value.aligned(team.distinct)


class CallbackIO:
    """Functions that give and take one transfer, as (this rank's replicas, ...). `give` may return a single row."""

    ordered = True
    shared: frozenset[str] = frozenset()

    def __init__(self, give: Callable[[str], np.ndarray], take: Callable[[str, np.ndarray], None]) -> None:
        self.give = give
        self.take = take

    def load(self, stream: str, cursor: Rows, team: Team) -> np.ndarray:
        rows = merge_equal_replicas(self.give(stream)[None])[0]
        return rows if len(rows) == 1 else rows[team.selector]

    def store(self, stream: str, cursor: Rows, value: Rows, team: Team) -> None:
        self.take(stream, value.per_replica())


def host_load(op: HostLoad) -> Performer:
    dtype = carrier(op.type.dtype)

    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        (cursor,) = arguments
        # Always a copy: the value may become state, and the caller may reuse its array.
        data = np.array(runtime.io.load(op.stream, cursor, team), dtype, order="C")
        sharing = cursor.sharing if op.stream in runtime.io.shared else None
        rows = Rows(data[sharing.first], sharing) if sharing and len(data) > 1 else Rows.of(data, team.size)
        return [rows, Rows(cursor.data + 1, cursor.sharing)]

    return perform


def host_store(op: HostStore) -> Performer:
    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        value, cursor = arguments
        runtime.io.store(op.stream, cursor, value, team)
        return [Rows(cursor.data + 1, cursor.sharing)]

    return perform


def merge_equal_replicas(array: np.ndarray) -> np.ndarray:
    """Keep one replica of a small (transfers, replicas, ...) input if they all get the same bytes."""
    if array.shape[1] == 1 or array[0, 0].size > _COMPARED_ELEMENTS:
        return array
    raw = np.ascontiguousarray(array).reshape(*array.shape[:2], array[0, 0].size).view(np.uint8)
    return array[:, :1] if (raw == raw[:, :1]).all() else array
