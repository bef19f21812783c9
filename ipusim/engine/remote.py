"""Loads and stores of remote buffers. An entry is a whole value, so a store copies nothing and keeps its sharing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ipusim.engine.rows import Rows
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.errors import poplar_application_runtime_error
from ipusim.program import Instruction
from ipusim.state import RemoteBuffer


def remote_load(instruction: Instruction, buffer: int) -> Performer:
    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        memory = runtime.store
        if (entry := _common_entry(memory.buffers[buffer], arguments[0], memory.replicas)) is not None:
            return [memory[buffer, entry]]
        parts = [
            (positions, memory[buffer, entry].restrict(team.positions[positions]))
            for entry, positions in _addressed(instruction, memory.buffers[buffer], arguments[0])
        ]
        return [parts[0][1] if len(parts) == 1 else Rows.merged(parts, team.size)]

    return perform


def remote_store(instruction: Instruction, buffer: int) -> Performer:
    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        memory, value = runtime.store, arguments[1]
        if (entry := _common_entry(memory.buffers[buffer], arguments[0], memory.replicas)) is not None:
            memory[buffer, entry] = value
            return []
        for entry, positions in _addressed(instruction, memory.buffers[buffer], arguments[0]):
            if len(positions) == memory.replicas:
                memory[buffer, entry] = value
            else:
                old = np.arange(memory.replicas), memory[buffer, entry]
                new = team.positions[positions], value.restrict(positions)
                memory[buffer, entry] = Rows.merged([old, new], memory.replicas)
        return []

    return perform


def _common_entry(buffer: RemoteBuffer, offset: Rows, replicas: int) -> int | None:
    """Return the entry if all of the rank's replicas address one that exists, as they nearly always do."""
    is_common = offset.sharing.count == 1 and offset.sharing.replicas == replicas
    return entry if is_common and 0 <= (entry := offset.data.item()) < buffer.entries else None


def _addressed(instruction: Instruction, buffer: RemoteBuffer, offset: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each entry that is addressed, with the positions in the team of the replicas that address it."""
    offsets = offset.per_replica().reshape(-1)
    for entry in sorted(set(offset.data.reshape(-1).tolist())):
        if not 0 <= entry < buffer.entries:
            raise poplar_application_runtime_error(
                f"{instruction} got the offset {entry}, but remote buffer {buffer.id} has {buffer.entries} entries. "
                "Give the buffer more entries, or keep the offset within them."
            )
        yield entry, np.flatnonzero(offsets == entry)
