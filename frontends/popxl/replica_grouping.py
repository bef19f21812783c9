"""Groups of replicas."""

from __future__ import annotations

import numpy as np

from popart import VariableRetrievalMode, VariableSettings
from popart import bindings as _ir
from poprep_collectives import Grouping
from poprep_collectives.layout import divisors


class ReplicaGrouping:
    """A partition of an Ir's replicas into equal groups."""

    def __init__(self, grouping: Grouping | None = None, /) -> None:
        if not isinstance(grouping, Grouping):
            raise RuntimeError("popxl.ReplicaGrouping cannot be constructed directly. Use `Ir.replica_grouping`.")
        self._core = grouping

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._core.assignment)

    @property
    def group_size(self) -> int:
        """The number of replicas in each group."""
        return self._core.size

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return self._core.count

    @property
    def is_const(self) -> bool:
        """Whether a stride and a group size describe the grouping."""
        return self._core.stride is not None

    @property
    def stride(self) -> int:
        """The distance between a group's neighbouring members. Raises `NotImplementedError` unless `is_const`."""
        if self._core.stride is None:
            raise NotImplementedError(f"{self!r} has no constant stride. Read its `assignment` instead.")
        return self._core.stride

    @property
    def const_rg(self) -> ReplicaGrouping:
        """This grouping if its stride is constant. Otherwise, the largest strided groups that lie within its own.

        Their stride is the smallest distance between two members of a group. Sharding and collectives use them.
        """
        if self.is_const:
            return self
        replicas, stride = self._core.replicas, int(np.diff(self._core.members).min())
        for size in reversed(divisors(self.group_size)[1:]):
            if replicas % (stride * size) == 0:
                finer = Grouping.strided(replicas, stride, size)
                if not np.diff(self._core.group_of[finer.members]).any():
                    return ReplicaGrouping(finer)
        return ReplicaGrouping(Grouping.strided(replicas, 1, 1))

    def transpose(self) -> ReplicaGrouping:
        """Group the replicas that have the same position within their groups."""
        return ReplicaGrouping(self._core.transpose())

    @property
    def _pb_replica_grouping(self) -> _ir.ReplicaGrouping:
        return _ir.ReplicaGrouping(self._core.replicas, self.stride, self.group_size)

    def _to_variable_settings(self, retrieval_mode: str = "one_per_group") -> VariableSettings:
        modes = {"one_per_group": VariableRetrievalMode.OnePerGroup, "all_replicas": VariableRetrievalMode.AllReplicas}
        return VariableSettings(self.stride, self.group_size, modes[retrieval_mode])

    def __eq__(self, other: object, /) -> bool:
        return isinstance(other, ReplicaGrouping) and self._core == other._core

    def __hash__(self) -> int:
        return hash(self._core)

    def __repr__(self) -> str:
        layout = f"stride={self.stride}" if self.is_const else f"assignment={self.assignment}"
        sizes = f"group_size={self.group_size}, num_groups={self.num_groups}"
        return f"ReplicaGrouping(num_replicas={self._core.replicas}, {layout}, {sizes})"


def grouping_of(group: ReplicaGrouping | None, replicas: int) -> Grouping:
    """The simulator's grouping for an optional argument, whose default is one group of all replicas."""
    if group is None:
        return Grouping.strided(replicas)
    if not isinstance(group, ReplicaGrouping):
        raise TypeError(f"Expected a ReplicaGrouping from `Ir.replica_grouping`, but got {type(group).__name__}.")
    if group._core.replicas != replicas:
        raise ValueError(
            f"{group!r} does not fit an Ir with {replicas} replicas. Set `replication_factor` before making groupings."
        )
    return group._core
