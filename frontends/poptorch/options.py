"""The options of an executor and of its DataLoader."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from typing_extensions import Self

from poprep_collectives.settings import POPTORCH_CACHE_DIR, POPTORCH_DEFAULT_OPTIONS
from poptorch._options.groups import TensorLocationSettings as TensorLocationSettings
from poptorch._options.groups import (
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from poptorch._options.store import OptionStore, count, member, require
from poptorch._options.strategies import PipelinedExecution, Strategy
from poptorch._options.text import apply_file, apply_json
from poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

FileName = str | os.PathLike[str]


class Options(OptionStore):
    """How a model is batched, replicated and placed. Setters return the options, so calls can be chained.

        options = poptorch.Options().replicationFactor(8).deviceIterations(4)
        options.Training.gradientAccumulation(2)

    An executor or a DataLoader freezes the options that it is given. `clone` returns a copy that can be changed.
    """

    _ipus_per_replica = 1
    """How many IPUs each replica reserves at least."""
    _has_default_output = False
    """An executor chose the output mode, since none was set."""

    def __init__(self) -> None:
        super().__init__(
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            device_iterations=1,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            anchored_tensors={},
            output_mode=OutputMode.Default,
            output_return_period=1,
            connection_type=ConnectionType.Always,
            sync_pattern=SyncPattern.Full,
            available_memory_proportion={},
        )
        self._jit, self._precision, self._training = _JitOptions(), _PrecisionOptions(), _TrainingOptions()
        self._distributed, self._locations = _DistributedOptions(), _TensorLocationOptions()
        self._popart = _PopartOptions()
        self._strategy: Strategy = PipelinedExecution()
        self._names_modules = self._shows_progress = True
        self._relaxed = False
        self._updatable_buffers: list[str] = []
        if folder := POPTORCH_CACHE_DIR.text:
            self.enableExecutableCaching(folder)
        if defaults := POPTORCH_DEFAULT_OPTIONS.text:
            self.from_json(defaults)

    @property
    def Jit(self) -> _JitOptions:
        """Deprecated options for tracing."""
        return self._jit

    @property
    def Precision(self) -> _PrecisionOptions:
        """Settings of floating-point arithmetic."""
        return self._precision

    @property
    def Training(self) -> _TrainingOptions:
        """Gradient accumulation, its reduction, and automatic loss scaling."""
        return self._training

    @property
    def Distributed(self) -> _DistributedOptions:
        """This process's place among several."""
        return self._distributed

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        """Which tensors rest off chip, and which are sharded."""
        return self._locations

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    def deviceIterations(self, device_iterations: int) -> Self:
        """Set how many batches one call works through."""
        return self._with(device_iterations=count(device_iterations, "deviceIterations"))

    def replicationFactor(self, replication_factor: int) -> Self:
        """Set the number of replicas that this process feeds."""
        return self._with(replication_factor=count(replication_factor, "replicationFactor"))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Give each micro-batch to a Consecutive or Orthogonal group of this many replicas."""
        if input_group_type not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise ValueError(f"Input groups must be Consecutive or Orthogonal, not {input_group_type!r}.")
        return self._with(input_group_size=count(input_group_size, "input_group_size"), input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """With False, let `forward` write to buffers although the replicas' copies then drift apart."""
        return self._with(broadcast_buffers=bool(broadcast_buffers))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Choose which micro-batches' results a call returns. EveryN needs the period."""
        period = _period(member(output_mode, OutputMode), output_return_period)
        return self._with(output_mode=output_mode, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        """Tell whether `outputMode` has been left as it was."""
        return self.output_mode == OutputMode.Default

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> Self:
        """Keep a tensor from `getTensorNames`, such as "Gradient___fc.bias", for `getAnchoredTensor(short_name)`."""
        mode = OutputMode.Default if output_mode is None else member(output_mode, OutputMode)
        anchor = long_name, mode, _period(mode, output_return_period)
        return self._with(anchored_tensors={**self.anchored_tensors, short_name: anchor})

    def randomSeed(self, random_seed: int) -> Self:
        """Seed the device, and call `torch.manual_seed`."""
        require(hasattr(random_seed, "__index__"), f"A random seed must be an integer, not {random_seed!r}.")
        self.createOrSet(random_seed=int(random_seed))
        torch.manual_seed(random_seed)
        return self

    def setExecutionStrategy(self, strategy: Strategy) -> Self:
        """Choose pipelined, sharded or phased execution of the model's blocks."""
        require(isinstance(strategy, Strategy), f"Expected a strategy such as ShardedExecution(), not {strategy!r}.")
        return self._with_private("_strategy", strategy)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Reserve the next power of two of IPUs, rather than refuse another number."""
        return self._with(auto_round_num_ipus=bool(auto_round_num_ipus))

    def useIpuModel(self, use_model: bool) -> Self:
        """Use a device of any size and memory."""
        return self._with(use_model=bool(use_model))

    def useIpuId(self, ipu_id: int) -> Self:
        """Use the device with this id in the simulated system."""
        return self._with(ipu_id=count(ipu_id, "useIpuId", 0))

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compile for an IPU of version 1, 2 or 21 without running."""
        return self._with(connection_type=ConnectionType.Never, ipu_version=count(ipu_version, "ipu_version"))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """Choose when an executor attaches to its device."""
        return self._with(connection_type=member(connection_type, ConnectionType))

    def updatableNamedBuffers(self, buffers: Iterable[str]) -> Self:
        """Name the buffers that `copyNamedBuffersToDevice` sends."""
        return self._with_private("_updatable_buffers", [buffers] if isinstance(buffers, str) else list(buffers))

    def enableExecutableCaching(self, path: FileName | None) -> Self:
        """Keep compiled programs in this folder, or with None stop doing so."""
        self._popart.set("enableEngineCaching", path is not None).set("cachePath", os.fspath(path or ""))
        return self

    def enableProfiling(self, profile_dir: FileName | None = None) -> Self:
        """Write each executor's `poprep.report` into a folder of its name, within this one."""
        return self._with(profile_dir=os.fspath(profile_dir or "."))

    def modelName(self, name: str) -> Self:
        """Name the model in reports. The default is "training" or "inference"."""
        return self._with(model_name=str(name))

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Feed the device random numbers instead of the inputs. Results are then zeros."""
        self._popart.set("syntheticDataMode", 2 if enabled else 0)
        return self

    def disableModuleNamescope(self) -> Self:
        """Leave the modules' names out of the names of ops."""
        return self._with_private("_names_modules", False)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Ignore settings in an optimizer's groups that belong to the whole optimizer, rather than refuse them."""
        return self._with_private("_relaxed", bool(relax))

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Let `compilationTime` answer. Compiling takes seconds, so no bar is drawn."""
        return self._with_private("_shows_progress", bool(show))

    def setAvailableMemoryProportion(self, available_memory_proportion: Mapping[str, float]) -> Self:
        """Poplar's budget for temporary memory, as in {"IPU0": 0.5}. It has no effect."""
        proportions = {}
        for key, proportion in available_memory_proportion.items():
            require(key.startswith("IPU") and key[3:].isdecimal(), f"Keys must be 'IPU0', 'IPU1' and so on: {key!r}")
            proportions[int(key[3:])] = proportion
        return self._with(available_memory_proportion=proportions)

    def enableStableNorm(self, enabled: bool) -> Self:
        """It has no effect: variances are always computed in the stable way."""
        self._popart.set("enableStableNorm", bool(enabled))
        return self

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """It has no effect: no cycles are counted."""
        return self._with(log_cycle_count=bool(log_cycle_count))

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        """It has no effect."""
        return self._with(sync_pattern=member(sync_pattern, SyncPattern))

    def logDir(self, log_dir: FileName) -> Self:
        """It has no effect: the log goes to standard error."""
        return self._with(log_dir=os.fspath(log_dir))

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        """It has no effect: each warning is given once."""
        return self._with(max_repeat_logs=max_lines)

    def sourceLocationExcludes(self, excludes: Iterable[str]) -> Self:
        """Skip files whose path holds one of these texts when looking for the line that an op comes from."""
        return self._with(source_location_excludes=list(excludes))

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        """Add to `sourceLocationExcludes`."""
        return self.sourceLocationExcludes([*self._values.get("source_location_excludes", ()), *excludes])

    def loadFromFile(self, filepath: FileName) -> Self:
        """Apply a file with one call on each line, such as `deviceIterations(4)`. The lines are run as Python."""
        self.checkIsFrozen()
        apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> Self:
        """Apply calls given as JSON, such as `{"deviceIterations": 4, "Training.gradientAccumulation": 2}`."""
        apply_json(self, string)
        return self

    def clone(self) -> Self:
        """Return a copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        """Return the values of these options and of their groups, by name."""
        return {key: value for store in (self, *self._parts()) for key, value in store._values.items()}

    def _with_private(self, attribute: str, value: Any) -> Self:
        self.checkIsFrozen(attribute.lstrip("_"))
        setattr(self, attribute, value)
        return self

    @property
    def _total_replicas(self) -> int:
        return self.replication_factor * self.Distributed.numProcesses

    @property
    def _input_groups(self) -> int:
        """How many different micro-batches this process's replicas take at once."""
        replicas, size = self.replication_factor, self.input_group_size
        require(replicas % size == 0, f"The input group size, {size}, must divide the replication factor, {replicas}.")
        return replicas // size

    @property
    def _micro_batches(self) -> int:
        """How many micro-batches one call takes."""
        return self.device_iterations * self.Training.gradient_accumulation * self._input_groups


def _period(mode: OutputMode, period: int | None) -> int:
    return count(period, "The output_return_period of EveryN") if mode == OutputMode.EveryN else 1
