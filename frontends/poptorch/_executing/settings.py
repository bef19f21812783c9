"""From PopTorch's options to PopART's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import fields
from enum import Enum
from typing import Any, get_args, get_origin, get_type_hints

import torch

import popart
from poptorch._logging import logger
from poptorch._recording.placing import Layout
from poptorch.enums import MeanReductionStrategy, ReductionType
from poptorch.options import Options
from poptorch.poptorch_core import Error

_LOCATIONS = {
    "location_activation": "activationTensorLocationSettings",
    "location_weight": "weightTensorLocationSettings",
    "location_optimizer": "optimizerStateTensorLocationSettings",
    "location_accumulator": "accumulatorTensorLocationSettings",
}
_WITHOUT_EFFECT = {"patterns", "patterns_level", "saveInitializersToFile"}
"""`_Popart.set` takes these besides the fields of SessionOptions."""


def session_options(options: Options, layout: Layout, training: bool) -> popart.SessionOptions:
    """Return the session's options for a model with this layout."""
    result = popart.SessionOptions()
    result.constantWeights = False
    result.enableLoadAndOffloadRNGState = True
    _replicate(result, options)
    _place(result, options, layout, training)
    _locate(result, options)
    precision = options.Precision
    result.enableStochasticRounding = precision.stochastic_rounding
    result.enableFloatingPointChecks = precision.floating_point_exceptions
    if precision.partials_type == torch.float16:
        result.partialsTypeMatMuls, result.convolutionOptions = "half", {"partialsType": "half"}
    if options.exists("profile_dir"):
        result.engineOptions = {"autoReport.all": "true", "autoReport.directory": options.profile_dir}
    if training:
        _train(result, options.Training)
    for name, value in options._Popart.options.items():
        if name not in _WITHOUT_EFFECT:
            _override(result, name, value)
    if not training and result.autoRecomputation is not popart.RecomputationType.NoRecompute:
        logger.debug("autoRecomputation has no effect on inference.")
        result.autoRecomputation = popart.RecomputationType.NoRecompute
    return result


def _replicate(result: popart.SessionOptions, options: Options) -> None:
    result.enableReplicatedGraphs = options.replication_factor > 1
    result.replicatedGraphCount = options.replication_factor
    if options.Distributed.numProcesses > 1:
        result.enableDistributedReplicatedGraphs = True
        result.globalReplicationFactor = options._total_replicas
        result.globalReplicaOffset = options.Distributed.processId * options.replication_factor


def _train(result: popart.SessionOptions, training: Any) -> None:
    result.enableGradientAccumulation = training.gradient_accumulation > 1
    result.accumulationFactor = training.gradient_accumulation
    reduction = ReductionType(training.accumulation_and_replication_reduction_type)
    result.accumulationAndReplicationReductionType = popart.ReductionType[reduction.name]
    if training.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running:
        result.meanAccumulationAndReplicationReductionStrategy = popart.MeanReductionStrategy.Running
    result.automaticLossScalingSettings.enabled = training.automatic_loss_scaling


def _place(result: popart.SessionOptions, options: Options, layout: Layout, training: bool) -> None:
    if layout.phases:
        result.virtualGraphMode = popart.VirtualGraphMode.ExecutionPhases
        result.executionPhaseSettings.phases = layout.phases
        result.executionPhaseSettings.stages = options._strategy._phase_ipus
    elif layout.ipus > 1:
        result.virtualGraphMode = popart.VirtualGraphMode.Manual
    if layout.stages > 1:
        _check_depth(options, layout.stages, training)
        result.enablePipelining = True
        result.autoRecomputation = popart.RecomputationType.Pipeline


def _check_depth(options: Options, stages: int, training: bool) -> None:
    if training and options.Training.gradient_accumulation < 2 * stages - 1:
        raise Error(
            "poptorch.Options().Training.gradientAccumulation must be greater than or equal to the number of pipeline "
            f"stages ({2 * stages - 1}) when using poptorch.PipelinedExecution. Please note that a model with {stages} "
            f"pipeline stages in PopTorch will have an additional {stages - 1} stages when training."
        )
    if not training and options.device_iterations < stages:
        raise Error(
            "poptorch.Options().deviceIterations must be greater than or equal to the number of pipeline stages "
            f"({stages}) when using PopTorch.PipelinedExecution."
        )


def _locate(result: popart.SessionOptions, options: Options) -> None:
    given = options.TensorLocations.toDict()
    result.numIOTiles = given.get("io_tiles", 0)
    for kind, field in _LOCATIONS.items():
        values: Mapping[str, int] = {"onChip": not options._strategy._phase_ipus, **given.get(kind, {})}
        settings = getattr(result, field)
        location = settings.location
        if not values["onChip"]:
            location.storage = popart.TensorStorage.OffChip
        if values.get("useIOTilesToLoad"):
            location.loadTileSet = popart.TileSet.IO
        if values.get("useIOTilesToStore"):
            location.storageTileSet = popart.TileSet.IO
        if values.get("useReplicatedTensorSharding"):
            location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
            if options.Distributed.numProcesses > 1:
                location.shardingDomain = popart.CommGroup(popart.CommGroupType.Consecutive, options.replication_factor)
        for threshold in values.keys() & {"minElementsForOffChip", "minElementsForReplicatedTensorSharding"}:
            setattr(settings, threshold, values[threshold])


def _override(result: popart.SessionOptions, name: str, value: Any) -> None:
    *path, last = name.split(".")
    try:
        record: Any = functools.reduce(getattr, path, result)
        old = getattr(record, last)
    except AttributeError:
        known = ", ".join(field.name for field in fields(result) if field.name[:3] == name[:3])
        raise Error(f"Unknown option '{name}' in _Popart.set. {f'There are {known}.' if known else ''}") from None
    if callable(old):
        old(value)
        return
    try:
        value = _typed(value, get_type_hints(type(record)).get(last, type(old)))
        setattr(record, last, {**old, **value} if isinstance(old, dict) else value)
    except (TypeError, ValueError) as error:
        raise Error(f"_Popart.set('{name}', {value!r}) is not valid: {error}") from None


def _typed(value: Any, kind: Any) -> Any:
    """Programs give enums as integers, and the items of collections as text."""
    if get_origin(kind) in (list, set) and not isinstance(value, str):
        return [_typed(item, get_args(kind)[0]) for item in value]
    if get_origin(kind) is dict:
        return {key: _typed(item, get_args(kind)[1]) for key, item in dict(value).items()}
    if isinstance(kind, type) and issubclass(kind, Enum) and not isinstance(value, kind):
        return kind(int(value))
    return int(value) if kind is int else str(value) if kind is str else value
