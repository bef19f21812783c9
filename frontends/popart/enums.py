"""PopART's enumerations."""

from enum import Enum


class ReductionType(Enum):
    Sum = 0
    Mean = 1
    NoReduction = 2


class ReplicatedTensorSharding(Enum):
    Off = 0
    On = 1
