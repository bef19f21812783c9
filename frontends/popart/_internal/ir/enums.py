"""The enums of the private IR."""

from enum import Enum


class ExecutionContext(Enum):
    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3
    OptimizerFromHostFragment = 4
    Subgraph = 5


class TileSet(Enum):
    Compute = 0
    IO = 1
    Undefined = 2
    N = 3


class TensorType(Enum):
    ActGrad = 0
    Const = 1
    Stream = 2
    Unknown = 3
    Variable = 4
