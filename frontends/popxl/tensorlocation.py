"""Where tensors live and where ops run."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from popart.bindings import ExecutionContext, TileSet

__all__ = ["ExecutionContext", "ReplicatedTensorSharding", "TensorLocation", "TensorStorage", "TileSet"]


class TensorStorage(Enum):
    """Whether a tensor is in the IPU's own memory or in streaming memory."""

    OnChip = "OnChip"
    OffChip = "OffChip"


class ReplicatedTensorSharding(Enum):
    """Whether each replica holds only a shard of a tensor."""

    Off = "Off"
    On = "On"


@dataclass(frozen=True)
class TensorLocation:
    """Where a tensor is kept, as `Tensor.location_info` gives it."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
