"""Groups of replicas, described without their number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipusim.errors import popart_exception
from popart._internal.records import Record
from popart.enums import CommGroupType
from popart.replica_grouping import ReplicaGrouping
from poprep.compiler.groups import GROUP_KINDS, GroupRule
from poprep_collectives import Grouping


@dataclass(slots=True, init=False)
class CommGroup(Record):
    """Groups of replicas: `CommGroup(type, replicaGroupSize)`, or `CommGroup(grouping)` from a ReplicaGrouping.

    Of 8 replicas, Consecutive with size 2 groups 0 with 1, and Orthogonal with size 2 groups 0 with 4. The default is
    one group of all replicas.
    """

    type: CommGroupType
    replicaGroupSize: int

    def __init__(self, type: Any = CommGroupType.All, replicaGroupSize: int = 0, *, grouping: Any = None) -> None:
        if hasattr(type, "getStride"):
            grouping = type
        self.type, self.replicaGroupSize = (type, replicaGroupSize) if grouping is None else _describe(grouping)

    def toReplicaGrouping(self, numReplicas: int) -> ReplicaGrouping:
        """Return the groups that this many replicas form. Raise popart_exception if the size does not divide it."""
        grouping = self._grouping(numReplicas)
        return ReplicaGrouping(numReplicas, grouping.stride, grouping.size)

    def _grouping(self, replicas: int) -> Grouping:
        return GroupRule(GROUP_KINDS[self.type], self.replicaGroupSize).grouping(replicas)


def _describe(grouping: Any) -> tuple[CommGroupType, int]:
    replicas, stride, size = grouping.getNumReplicas(), grouping.getStride(), grouping.getGroupSize()
    if size == replicas:
        return CommGroupType.All, 0
    if size == 1:
        return CommGroupType.Ungrouped, 0
    if stride == 1:
        return CommGroupType.Consecutive, size
    if stride * size == replicas:
        return CommGroupType.Orthogonal, size
    raise popart_exception(
        f"The '{grouping.str()}' cannot be converted to a `popart::CommGroup`: its groups are neither consecutive "
        "nor spread over all replicas."
    )
