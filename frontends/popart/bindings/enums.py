"""The enums of the private IR."""

from enum import Enum


class ExecutionContext(Enum):
    """When an op runs: in a step, or while weights or the optimizer move between host and device."""

    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3
    OptimizerFromHostFragment = 4
    Subgraph = 5


class TileSet(Enum):
    """The tiles of an IPU that an op or a tensor is placed on."""

    Compute = 0
    IO = 1
    Undefined = 2
    N = 3


class TensorType(Enum):
    """Where a tensor's value comes from. `ActGrad` means that an op computes it."""

    ActGrad = 0
    Const = 1
    Stream = 2
    Unknown = 3
    Variable = 4
