"""The enums of the private IR."""

from enum import Enum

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
