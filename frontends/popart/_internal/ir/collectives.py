"""The arguments of collectives."""

from __future__ import annotations

import builtins
from enum import Enum

from ipusim.errors import popart_exception
from poprep_collectives import Grouping, Operator
from poprep_collectives.errors import GroupingError


class CollectiveOperator(Enum):
    Add = 0
    Mean = 1
    Mul = 2
    Min = 3
    Max = 4
    LogicalAnd = 5
    LogicalOr = 6
    SquareAdd = 7
    Local = 8

    @property
    def _core(self) -> Operator:
        return Operator(("add", "mean", "mul", "min", "max", "and", "or", "square_add", "local")[self.value])


class ReplicaGrouping:
    """Groups of `groupSize` replicas that lie `stride` apart; by default, one group of all."""

    def __init__(self, numReplicas: int, stride: int | None = 1, groupSize: int | None = None) -> None:
        try:
            self._core = Grouping.strided(numReplicas, 1 if stride is None else stride, groupSize)
        except GroupingError as error:
            raise popart_exception(builtins.str(error)) from None

    def getNumReplicas(self) -> int:
        return self._core.replicas

    def getStride(self) -> int:
        return self._core.stride or 1

    def getGroupSize(self) -> int:
        return self._core.size

    def getNumGroups(self) -> int:
        return self._core.count

    def getGroupAt(self, replica: int) -> int:
        return self._core.assignment[_checked("replica", replica, self._core.replicas)]

    def getIndexInGroupAt(self, replica: int) -> int:
        return int(self._core.index_of[_checked("replica", replica, self._core.replicas)])

    def getReplicasAt(self, group: int) -> list[int]:
        return self._core.members[_checked("group", group, self._core.count)].tolist()

    def getReplicaAt(self, group: int, index: int = 0) -> int:
        return self.getReplicasAt(group)[_checked("index", index, self._core.size)]

    def getTranspose(self) -> ReplicaGrouping:
        transposed = self._core.transpose()
        if transposed.stride is None:
            raise popart_exception(f"The transpose of {self!r} cannot be represented by a stride and a group size.")
        return ReplicaGrouping(transposed.replicas, transposed.stride, transposed.size)

    def str(self) -> builtins.str:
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
