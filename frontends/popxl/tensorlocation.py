"""Where tensors live and where ops run."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from popart._internal.ir import ExecutionContext, TileSet

__all__ = ["ExecutionContext", "ReplicatedTensorSharding", "TensorLocation", "TensorStorage", "TileSet"]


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
