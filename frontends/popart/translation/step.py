"""From session options and a data flow to the settings of a step."""

from __future__ import annotations

import logging
from typing import Any

from ipusim.errors import popart_exception
from popart.dataflow import AnchorReturnType, DataFlow
from popart.enums import (
    AnchorReturnTypeId,
    GradientTensorTrackingMethod,
    MeanReductionStrategy,
    RecomputationType,
    ReductionType,
    ReplicatedTensorSharding,
    TensorStorage,
    VirtualGraphMode,
)
from popart.locations import TensorLocation
from popart.options import SessionOptions
from poprep.compiler.optimizers.base import Batching, Optimizer
from poprep.compiler.training.settings import Anchor, AutomaticScaling, Location, Locations, Placement, StepSettings

_MODES: dict[VirtualGraphMode, Any] = {
    VirtualGraphMode.Off: "off",
    VirtualGraphMode.Manual: "manual",
    VirtualGraphMode.Auto: "auto",
    VirtualGraphMode.ExecutionPhases: "phases",
}
_RECOMPUTATION: dict[RecomputationType, Any] = {
    RecomputationType.NoRecompute: None,
    RecomputationType.Standard: "standard",
    RecomputationType.NormOnly: "norms",
    RecomputationType.Pipeline: "pipeline",
    RecomputationType.RecomputeAll: "all",
}

log = logging.getLogger("popart.transform")


def step_settings(
    flow: DataFlow, options: SessionOptions, loss: str | None, optimizer: Optimizer | None, ipus: int = 1
) -> StepSettings:
    """Return the step of a session whose device has this many IPUs for each replica."""
    settings = StepSettings(
        batches=flow.batchesPerStep(),
        anchors={name: _anchor(flow.art(name)) for name in flow.anchors()},
        loss=loss,
        optimizer=optimizer,
        batching=_batching(options),
        locations=_locations(options),
        placement=_placement(options, ipus),
        recomputation=_RECOMPUTATION[options.autoRecomputation],
        float32_loss_scale=options.ensureFp32LossScaleTensor,
        automatic_scaling=_automatic_scaling(options),
        forward_only=options.createImplicitPipeliningFwdOnlyProgram,
        batch_slices=max(options.batchSerializationSettings.factor, 1),
        io_tiles=options.numIOTiles,
    )
    if settings.forward_only and (pipelining := settings.placement.pipelining) != "implicit":
        cause = "with explicit" if pipelining else "without implicit"
        raise popart_exception(
            f"Implicit pipelining forward-only program is not supported {cause} pipelining. "
            "createImplicitPipeliningFwdOnlyProgram needs implicit pipelining: enablePipelining, without "
            "enableExplicitIR."
        )
    gradients = settings.batching.micro_batches * settings.batching.replicas if optimizer else 0
    if gradients > 1 and options.accumulationAndReplicationReductionType is ReductionType.NoReduction:
        raise popart_exception(
            f"accumulationAndReplicationReductionType is NoReduction, but each update has {gradients} gradients to "
            "reduce. Use Sum or Mean."
        )
    return settings


def _anchor(art: AnchorReturnType) -> Anchor:
    if art.id() is AnchorReturnTypeId.EveryN:
        return Anchor(period=art.rp())
    kind: Any = art.id().name.lower()
    return Anchor(kind)


def _batching(options: SessionOptions) -> Batching:
    factor, reduction = options.accumulationFactor, options.accumulationAndReplicationReductionType
    if factor > 1 and not options.enableGradientAccumulation:
        raise popart_exception(
            f"enableGradientAccumulation is false, but accumulationFactor > 1. Enable it, or set the factor ({factor}) "
            "to 1."
        )
    if factor < 1:
        raise popart_exception(f"accumulationFactor must be at least 1, but is {factor}.")
    running = options.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Running
    return Batching(
        factor if options.enableGradientAccumulation else None,
        options.getGlobalReplicationFactor(),
        ("running_mean" if running else "mean") if reduction is ReductionType.Mean else "sum",
    )


def _locations(options: SessionOptions) -> Locations:
    def convert(location: TensorLocation, off_chip_from: int = 0, sharded_from: int = 0) -> Location:
        off_chip = off_chip_from if location.storage is TensorStorage.OffChip else None
        if location.replicatedTensorSharding is ReplicatedTensorSharding.Off:
            return Location(off_chip)
        if options._local_replicas == 1:
            log.warning("Replicated tensor sharding is ignored, because this process has only one replica.")
            return Location(off_chip)
        domain = location.shardingDomain._grouping(options.getGlobalReplicationFactor())
        return Location(off_chip, sharded_from, domain.size)

    by_role = {
        role: convert(given.location, given.minElementsForOffChip, given.minElementsForReplicatedTensorSharding)
        for role, given in (
            ("activation", options.activationTensorLocationSettings),
            ("weight", options.weightTensorLocationSettings),
            ("optimizer_state", options.optimizerStateTensorLocationSettings),
        )
    }
    by_role["accumulator"] = convert(options.accumulatorTensorLocationSettings.location)  # No thresholds apply.
    return Locations(by_role, {name: convert(given) for name, given in options.tensorLocationSettingsOverride.items()})


def _placement(options: SessionOptions, ipus: int) -> Placement:
    explicit = options.useHostCopyOps and options.enableExplicitMainLoops and options.explicitRecomputation
    return Placement(
        ipus=ipus,
        mode=_MODES[options.virtualGraphMode],
        split_ratios=tuple(options.virtualGraphSplitRatios),
        pipelining=("explicit" if explicit else "implicit") if options.enablePipelining else None,
        phases=options.executionPhaseSettings.phases,
        phase_ipus=options.executionPhaseSettings.stages,
    )


def _automatic_scaling(options: SessionOptions) -> AutomaticScaling | None:
    given = options.automaticLossScalingSettings
    if not given.enabled:
        return None
    method = given.gradientTensorTrackingMethod
    tracked: Any = "products" if method is GradientTensorTrackingMethod.ConvAndMatmulGradients else "all"
    if (method is GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors) != bool(given.toTrackTensors):
        raise popart_exception(
            "[AutomaticLossScale transform] toTrackTensors must name tensors exactly when gradientTensorTrackingMethod "
            f"is GradientsOfUserSpecifiedTensors, but they are {given.toTrackTensors} and {method.name}."
        )
    return AutomaticScaling(
        tuple(given.toTrackTensors or ()) or tracked,
        given.binEdgeLocation,
        given.thresholdUpperCountProportion,
        given.updatePeriod,
    )
