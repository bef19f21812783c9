"""Session options."""

from __future__ import annotations

from dataclasses import dataclass, field

from popart.enums import ReductionType, ReplicatedTensorSharding


@dataclass(slots=True)
class TensorLocation:
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off


@dataclass(slots=True)
class TensorLocationSettings:
    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForReplicatedTensorSharding: int = 8192


@dataclass(slots=True)
class SessionOptions:
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    accumulationFactor: int = 1
    constantWeights: bool = True
    enableDistributedReplicatedGraphs: bool = False
    enableGradientAccumulation: bool = False
    enableReplicatedGraphs: bool = False
    globalReplicaOffset: int = 0
    globalReplicationFactor: int = 1
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(default_factory=TensorLocationSettings)
    replicatedGraphCount: int = 1

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1
