"""Where tensors live and where ops run."""

from __future__ import annotations

from dataclasses import dataclass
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


class TensorStorage(Enum):
    OnChip = "OnChip"
    OffChip = "OffChip"


class ReplicatedTensorSharding(Enum):
    Off = "Off"
    On = "On"


@dataclass(frozen=True)
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
