"""The groups of settings nested in SessionOptions."""

from __future__ import annotations

from dataclasses import dataclass, field

from popart._internal.records import Record
from popart.enums import (
    AccumulateOuterFragmentSchedule,
    AutodiffStitchStrategy,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    GradientTensorTrackingMethod,
)


@dataclass(slots=True)
class AccumulateOuterFragmentSettings(Record):
    """How PopART orders the weight updates after accumulation. It has no effect in poprep."""

    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass(slots=True)
class AutodiffSettings(Record):
    """How PopART connects gradient graphs to forward graphs. It has no effect in poprep."""

    stitchStrategy: AutodiffStitchStrategy = AutodiffStitchStrategy.RecomputeAllNonInputs


@dataclass(slots=True)
class AutomaticLossScalingSettings(Record):
    """Adjusts the loss scale of a float16 model while it trains. The optimizer's "lossScaling" must not be const.

    Every `updatePeriod` updates, the scale is halved if more than `thresholdUpperCountProportion` of the tracked
    gradients' magnitudes reach 65504 x `binEdgeLocation`, and doubled otherwise. `toTrackTensors` goes with the method
    `GradientsOfUserSpecifiedTensors`.
    """

    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: GradientTensorTrackingMethod = (
        GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


@dataclass(slots=True)
class BatchSerializationSettings(Record):
    """Runs a micro-batch in `factor` slices. Only `factor` is read, and it changes reports, not results."""

    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: BatchSerializationTransformContext = BatchSerializationTransformContext.Fwd
    method: BatchSerializationMethod = BatchSerializationMethod.UnrollDynamic
    batchSchedule: BatchSerializationBatchSchedule = BatchSerializationBatchSchedule.Isomorphic


@dataclass(slots=True, init=False)
class ExecutionPhaseSettings(Record):
    """Runs a model in `phases` parts, which take turns on `stages` IPUs. The schedules have no effect in poprep."""

    phases: int
    stages: int
    weightIOSchedule: ExecutionPhaseIOSchedule
    activationIOSchedule: ExecutionPhaseIOSchedule
    optimizerStateIOSchedule: ExecutionPhaseIOSchedule
    accumulatorIOSchedule: ExecutionPhaseIOSchedule
    schedule: ExecutionPhaseSchedule

    def __init__(
        self,
        phases: int = 0,
        stages: int = 2,
        weightIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload,
        activationIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload,
        optimizerStateIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.OnDemand,
        accumulatorIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload,
        optimizerSchedule: ExecutionPhaseSchedule = ExecutionPhaseSchedule.Interleaving,
    ) -> None:
        self.phases, self.stages, self.schedule = phases, stages, optimizerSchedule
        self.weightIOSchedule, self.activationIOSchedule = weightIOSchedule, activationIOSchedule
        self.optimizerStateIOSchedule, self.accumulatorIOSchedule = optimizerStateIOSchedule, accumulatorIOSchedule


@dataclass(slots=True)
class ExperimentalSettings(Record):
    """Switches of PopART's compiler. They have no effect in poprep."""

    createHostTransferableTensorWithOffset: bool = False
    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)


@dataclass(slots=True)
class ReplicatedCollectivesSettings(Record):
    """Which collectives PopART may merge. They have no effect in poprep, which merges small ones by itself."""

    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False
