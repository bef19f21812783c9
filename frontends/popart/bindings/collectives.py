"""The arguments of collectives."""

from __future__ import annotations

from enum import Enum

from popart.replica_grouping import ReplicaGrouping as ReplicaGrouping
from poprep_collectives import Operator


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
