"""Groups of replicas."""

from __future__ import annotations

from collectives import Grouping


class ReplicaGrouping:
    def __init__(self, grouping: Grouping) -> None:
        self._core = grouping

    @property
    def assignment(self) -> list[int]:
        return list(self._core.assignment)

    @property
    def group_size(self) -> int:
        return self._core.size

    @property
    def num_groups(self) -> int:
        return self._core.count
