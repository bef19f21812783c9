"""The groups within `Options`, such as `Options.Training`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import Self

from poprep.job.distribution import spreads
from poprep.job.instances import current_instance, runs_as_instances
from poptorch._logging import logger
from poptorch._options.store import OptionStore, count, member, require
from poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType


class _JitOptions(OptionStore):
    """What remains of the options for `torch.jit.trace`."""

    def traceModel(self, trace_model: bool) -> Self:
        """Deprecated. Models are always recorded through PyTorch's dispatcher, so True is a ValueError."""
        if trace_model:
            raise ValueError("options.Jit.traceModel(True) is no longer supported. Remove the call.")
        logger.warning("options.Jit.traceModel is deprecated and has no effect.")
        return self


class _PrecisionOptions(OptionStore):
    """Settings of floating-point arithmetic."""

    def __init__(self) -> None:
        super().__init__(floating_point_exceptions=False, stochastic_rounding=False, partials_type=torch.float32)

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Make a call fail when an op makes a NaN or an infinity out of finite values."""
        return self._with(floating_point_exceptions=bool(enabled))

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Round 16-bit results up or down at random, in proportion to the distance."""
        return self._with(stochastic_rounding=bool(enabled))

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """Choose torch.float or torch.half for the partial sums of products. It changes reports, not values."""
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(f"The parameter to setPartialsType should be either torch.float or torch.half: {dtype}")
        return self._with(partials_type=dtype)

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        """Deprecated. Mixed operands always widen to float32."""
        logger.warning("options.Precision.halfFloatCasting is deprecated and has no effect.")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        """Deprecated. Running statistics have the type of their buffers."""
        logger.warning("options.Precision.runningStatisticsAlwaysFloat is deprecated and has no effect.")
        return self


class _TrainingOptions(OptionStore):
    """Options that only a trainingModel reads."""

    def __init__(self) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
            convolution_dithering=False,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """Set how many micro-batches each replica works through for one update."""
        return self._with(gradient_accumulation=count(gradient_accumulation, "gradientAccumulation"))

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Choose whether the gradients of micro-batches and replicas are averaged, the default, or summed."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "reduction_type must be set to poptorch.ReductionType.Mean or poptorch.ReductionType.Sum, not "
                f"{reduction_type!r}."
            )
        return self._with(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        """Choose when a mean of gradients divides. A float16 `accum_type` makes it Running."""
        strategy = member(mean_reduction_strategy, MeanReductionStrategy)
        return self._with(meanAccumulationAndReplicationReductionStrategy=strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        """Let the device adjust the loss scale to the gradients, starting from the optimizer's `loss_scaling`."""
        return self._with(automatic_loss_scaling=bool(enabled))

    def setConvolutionDithering(self, enabled: bool) -> Self:
        """A hint for Poplar's layout of convolutions. It has no effect."""
        return self._with(convolution_dithering=bool(enabled))


class _DistributedOptions(OptionStore):
    """This process's place among several, each of which feeds its own `replicationFactor` replicas.

    Under `poprun` they are the instances. Under plain `mpirun` all ranks together count as one process.
    """

    def __init__(self) -> None:
        instance = current_instance()
        super().__init__(num_distributed_processes=instance.count, distributed_process_id=instance.index)
        if not (runs_as_instances() or spreads()):
            self._read_environment("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    @property
    def processId(self) -> int:
        """This process's number, from 0."""
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        """The number of processes."""
        return self.num_distributed_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """Set this process's number, and the number of processes."""
        return self._place(process_id, num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Read the number of processes, and this one's, from these environment variables."""
        return self._read_environment(var_num_processes, var_process_id)

    def disable(self) -> Self:
        """Run on this process alone."""
        return self._place(0, 1)

    def _read_environment(self, size: str, rank: str) -> Self:
        return self._place(int(os.environ.get(rank, "0")), int(os.environ.get(size, "1")))

    def _place(self, index: int, processes: int) -> Self:
        index, processes = count(index, "process_id", 0), count(processes, "num_processes")
        require(index < processes, f"The process id, {index}, must be less than the number of processes, {processes}.")
        return self._with(distributed_process_id=index, num_distributed_processes=processes)


class TensorLocationSettings(OptionStore):
    """Where one kind of tensor rests between uses, and whether replicas share it out. It changes no value."""

    def minElementsForOffChip(self, min_elements: int) -> Self:
        """Keep tensors with fewer elements on the chip."""
        return self._with(minElementsForOffChip=count(min_elements, "min_elements", 0))

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        """Leave tensors with fewer elements whole. The default is 8192."""
        return self._with(minElementsForReplicatedTensorSharding=count(min_elements, "min_elements", 0))

    def useOnChipStorage(self, use: bool = True) -> Self:
        """Keep the tensors on the chip, or with False in streaming memory."""
        return self._with(onChip=int(use))

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        """Give each of this process's replicas one part of each tensor."""
        return self._with(useReplicatedTensorSharding=int(use))

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        """Load the tensors through the IO tiles."""
        return self._with(useIOTilesToLoad=int(use))

    def useIOTilesToStore(self, use: bool = True) -> Self:
        """Keep the tensors on the IO tiles."""
        return self._with(useIOTilesToStore=int(use))


class _TensorLocationOptions(OptionStore):
    """A TensorLocationSettings for each kind of tensor."""

    def numIOTiles(self, num_tiles: int) -> Self:
        """Set tiles aside for transfers."""
        require(num_tiles in range(32, 193, 2), "numIOTiles must be an even number between 32 and 192.")
        return self._with(io_tiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        """Locate the activations."""
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        """Locate the weights."""
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        """Locate the optimizer's state."""
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        """Locate the accumulated gradients."""
        return self._locate("accumulator", location)

    def _locate(self, kind: str, location: TensorLocationSettings) -> Self:
        require(isinstance(location, TensorLocationSettings), f"Expected a TensorLocationSettings, not {location!r}.")
        return self._with(**{f"location_{kind}": location.toDict()})


class _PopartOptions(OptionStore):
    """Fields of `popart.SessionOptions`. They override what the other options imply."""

    @property
    def options(self) -> dict[str, Any]:
        """What `set` has stored."""
        return self._values

    def set(self, key: str, value: Any) -> Self:  # type: ignore[override]
        """Set a field, which may be dotted, as in "batchSerializationSettings.factor". Enums may be integers."""
        return self._with(**{key: value})

    def setEngineOptions(self, engine_options: Mapping[str, str]) -> Self:
        """Set Poplar's engine options."""
        return self.set("engineOptions", dict(engine_options))

    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> Self:
        """Choose among PopART's rewrites of a graph. It has no effect."""
        require(isinstance(patterns, Mapping), f"Expected a dict from names of patterns to bools, not {patterns!r}.")
        return self._with(patterns=dict(patterns), patterns_level=count(level, "level", 0))
