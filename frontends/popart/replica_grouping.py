"""Groups of replicas, described by their number, a stride and a size."""

from __future__ import annotations

import builtins

from ipusim.errors import popart_exception
from poprep_collectives import Grouping
from poprep_collectives.errors import GroupingError


class ReplicaGrouping:
    """Groups of `groupSize` replicas that lie `stride` apart; by default, one group of all."""

    def __init__(self, numReplicas: int, stride: int | None = 1, groupSize: int | None = None) -> None:
        try:
            self._core = Grouping.strided(numReplicas, 1 if stride is None else stride, groupSize)
        except GroupingError as error:
            raise popart_exception(builtins.str(error)) from None

    def getNumReplicas(self) -> int:
        """Return the number of replicas in all groups together."""
        return self._core.replicas

    def getStride(self) -> int:
        """Return the distance between neighbouring members of a group."""
        return self._core.stride or 1

    def getGroupSize(self) -> int:
        """Return the number of replicas in each group."""
        return self._core.size

    def getNumGroups(self) -> int:
        """Return the number of groups."""
        return self._core.count

    def getGroupAt(self, replica: int) -> int:
        """Return the group that a replica belongs to."""
        return self._core.assignment[_checked("replica", replica, self._core.replicas)]

    def getIndexInGroupAt(self, replica: int) -> int:
        """Return a replica's position among the members of its group."""
        return int(self._core.index_of[_checked("replica", replica, self._core.replicas)])

    def getReplicasAt(self, group: int) -> list[int]:
        """Return the members of a group."""
        return self._core.members[_checked("group", group, self._core.count)].tolist()

    def getReplicaAt(self, group: int, index: int = 0) -> int:
        """Return one member of a group."""
        return self.getReplicasAt(group)[_checked("index", index, self._core.size)]

    def getTranspose(self) -> ReplicaGrouping:
        """Return the grouping that joins the replicas with equal positions in their groups."""
        transposed = self._core.transpose()
        if transposed.stride is None:
            raise popart_exception(f"The transpose of {self!r} cannot be represented by a stride and a group size.")
        return ReplicaGrouping(transposed.replicas, transposed.stride, transposed.size)

    def str(self) -> builtins.str:
        """Return the same text as `repr`."""
        return repr(self)

    def __eq__(self, other: object, /) -> bool:
        return isinstance(other, ReplicaGrouping) and self._core == other._core

    def __ne__(self, other: object, /) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._core)

    def __repr__(self) -> builtins.str:
        replicas, size = self._core.replicas, self._core.size
        return f"ReplicaGrouping(numReplicas={replicas}, stride={self.getStride()}, groupSize={size})"


def _checked(what: str, value: int, count: int) -> int:
    if not 0 <= value < count:
        raise popart_exception(f"The requested {what}, {value}, is outside the valid range of 0 to {count - 1}.")
    return value
