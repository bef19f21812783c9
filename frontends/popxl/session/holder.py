"""A PopXL session as checkpoints see it."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from ipusim.ops.transfer import RemoteStore
from ipusim.site import MAIN
from poprep.storage.holder import Holder

if TYPE_CHECKING:
    from popxl.session.session import Session


class PopxlHolder(Holder):
    def __init__(self, session: Session) -> None:
        self._session, self._host = session, session._variables
        self.core = session._core
        self.read_only = self._host.read_only
        main = self.core.program.entries[MAIN]
        stores = any(isinstance(instruction.op, RemoteStore) for instruction in main.region.walk())
        self.trains = stores or not self._host._arrays.keys().isdisjoint(main.writes)

    def device_is_current(self, name: str) -> bool:
        # A session that was left without fetching its weights still has them, and they are what a save is for.
        stale = self._host._stale
        return self._session._is_loaded or (name in stale if name in self._host._arrays else bool(stale))

    def begin_load(self) -> bool:
        return self._session._is_loaded

    def store(self, name: str, value: np.ndarray) -> None:
        self._host._store(name, value)

    def end_load(self, names: Collection[str]) -> None:
        host = self._host
        host._stale.difference_update(names)
        for name in names:
            rows = self.core.restored.get(name)
            if name in host._by_replica:
                host._by_replica[name][...] = host._spread(name) if rows is None else rows
            elif rows is not None and self.core.program.variables[name].all_replicas:
                host._by_replica[name] = rows.copy()
