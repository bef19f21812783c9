"""Inference and training sessions."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from ipusim.program import Program
from ipusim.site import MAIN
from ipusim.state import Role
from popart._session.compilation import hyperparameter_values
from popart._session.executables import ModelExecutable, Source
from popart._session.inspection import serialised, tensor_types
from popart._session.model_file import Checkpoint
from popart._session.numerics import resolve_numerics
from popart._session.option_checks import check_engine_options, check_options
from popart._session.placement import distribution_for
from popart._session.ports import Ports
from popart._session.profiling import review_program, summary_report
from popart._session.randomness import Randomness
from popart.builder import InputShapeInfo
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import DeviceType, IrSerializationFormat, SyntheticDataMode
from popart.exceptions import OutOfMemoryException as OutOfMemoryException
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.stepio import IStepIO, SyntheticIO
from popart.tensorinfo import TensorInfo
from popart.weights import IWeightsIO, Weights
from poprep import weightless
from poprep.files import write_once
from poprep.onnx.files import ModelSource
from poprep.session import SessionCore, Traits

_log = logging.getLogger("popart.session")

FileName = str | os.PathLike[str]


class _Session:
    """Everything after construction works from the Program and the host's values, never from the Graph."""

    def __init__(
        self,
        model: ModelSource,
        flow: DataFlow,
        loss: str | None,
        optimizer: Optimizer | None,
        device: DeviceInfo,
        input_shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        name: str,
    ) -> None:
        if not isinstance(device, DeviceInfo):
            raise popart_exception(f"A session needs a device from DeviceManager, but deviceInfo is {device!r}.")
        self._name, self._device = name, device
        self._flow, self._optimizer = copy.deepcopy(flow), copy.deepcopy(optimizer)
        self._options = options = copy.deepcopy(options or SessionOptions())
        self._patterns = copy.deepcopy(patterns or Patterns())
        check_options(options)
        resolve_numerics(options, device)
        self._distribution = distribution_for(options)
        self._checkpoint = Checkpoint(model)
        self._patterns._check(self._checkpoint.proto)
        self._prepared = self._has_run = False
        source = Source(
            self._checkpoint.proto, self._flow, loss, self._optimizer, copy.deepcopy(input_shapes), self._patterns
        )
        self._executable = ModelExecutable(source, options, device, self._distribution)
        self._adopt(*self._executable.build())

    def _adopt(self, program: Program, host: dict[str, np.ndarray], seed: np.ndarray | None) -> None:
        """Make this the session's Program, with these initial values of its variables."""
        options, graph = self._options, self._checkpoint.proto.graph
        shared = {**options._shared(), "batchesPerStep": self._flow.batchesPerStep()}
        trains = self._optimizer is not None
        constant_weights = not trains and options.constantWeights
        traits = Traits(
            self._name,
            self._device.ipuVersion,
            self._executable,
            trains,
            optimizer=self._optimizer._core() if self._optimizer else None,
            constant_weights=constant_weights,
            frozen=() if constant_weights else self._executable.frozen_weights(program),
            model_value=self._executable.model_value,
        )
        self._core = core = SessionCore(program, host, self._distribution, shared, traits)
        self._weights = Weights(core, separate_staging=options.enableVariablesCaching)
        self._randomness = Randomness(core, self._device, seed)
        prefetch = options.enablePrefetchDatastreams and self._device.type is DeviceType.Ipu
        self._ports = Ports(core, self._flow, options, [x.name for x in (*graph.input, *graph.initializer)], prefetch)
        mode = options.syntheticDataMode
        self._synthetic = None if mode is SyntheticDataMode.Off else SyntheticIO(self._ports, mode)
        self._sends_by_itself = not trains or not graph.initializer or bool(self._synthetic)
        self._exported_runs = 0
        self._identity = object()  # The device remembers this rather than the session, which must stay collectable.

    def __poprep_session__(self, loading: bool = False) -> SessionCore:
        if loading:  # Loading the engine restarts the seeds, so it must not happen afterwards.
            self.prepareDevice(loadEngine=False)
            self._ensure_loaded("load_checkpoint")
        return self._core

    @property
    def dataFlow(self) -> DataFlow:
        return self._flow

    @property
    def replicationFactor(self) -> int:
        return self._options._local_replicas

    @property
    def accumulationFactor(self) -> int:
        return self._options._accumulation

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if not self._prepared:
            check_engine_options(self._options)
            review_program(self, self._options, self._device, self._name)
            with_variables = self._options.enableVariablesCaching
            self._executable.fill_cache(lambda: self._executable.contents(self._core, with_variables))
            self._prepared = True
            _log.info("Graph compiled")
        if loadEngine and self._options.compileEngine:
            self._ensure_loaded("prepareDevice")

    def loadEngineAndConnectStreams(self) -> None:
        """Put the program on the device, with its seed and hyper-parameters. Weights are sent separately."""
        if not (self._prepared and self._options.compileEngine):
            raise popart_runtime_error(
                "Trying to load an engine but no compiled engine. Call prepareDevice first, with compileEngine on."
            )
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error(
                "Trying to load an engine on an offline device, which can only compile. Call prepareDevice(False)."
            )
        if not self._device.tryAttachUntilTimeout():
            raise popart_runtime_error(f"Failed to attach to device {self._device.id}: another one holds its IPUs.")
        self._randomness.restart()
        self._send_hyperparameters()
        self._device._loaded = self._identity
        _log.info("Engine loaded")

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        return {port.name: port.new_array() for port in self._ports.anchors}

    def run(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are `(stepio, debugName="")` or `(programHandle, stepio, debugName="")`."""
        if "programHandle" not in kwargs and not (args and isinstance(args[0], str)):
            args = (MAIN, *args)
        self._run(*args, **kwargs)

    def _run(self, programHandle: str, stepio: IStepIO, debugName: str = "") -> None:
        if not isinstance(stepio, IStepIO):
            raise TypeError(f"run takes a PyStepIO or a PyStepIOCallback, but was given a {type(stepio).__name__}.")
        if self._device.type is DeviceType.OfflineIpu:
            raise popart_runtime_error("Offline IPU device is not configured for execution")
        if programHandle not in self._core.program.entries:
            programs = list(self._core.program.entries)
            raise popart_exception(f"No program with handle '{programHandle}'. This session has {programs}.")
        if self._core.weights.awaited and not self._sends_by_itself:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers and the session has been created "
                "in training mode"
            )
        self._ensure_loaded("run")
        stepio = self._synthetic or stepio
        if not self._has_run:
            stepio._check(self._ports)
        self._weights.ensure_on_device()
        stepio._run(self._core, self._ports, programHandle)
        self._has_run = True

    def weightsFromHost(self) -> None:
        self._ensure_loaded("weightsFromHost")
        self._weights.to_device()

    def weightsToHost(self) -> None:
        self._ensure_loaded("weightsToHost")
        self._weights.to_staging()

    def readWeights(self, weightsIo: IWeightsIO, /) -> None:
        self._weights.read(weightsIo._weights)

    def writeWeights(self, weightsIo: IWeightsIO, /) -> None:
        self._check_weights_can_change("writeWeights")
        self._weights.write(weightsIo._weights)

    def resetHostWeights(
        self, modelProtoOrFilename: ModelSource, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        self._check_weights_can_change("resetHostWeights")
        values = Checkpoint(modelProtoOrFilename).initializers()
        if not ignoreWeightsInModelWithoutCorrespondingHostWeight:
            known = self._weights.variables.keys() | self._ports.model_inputs
            if unknown := [name for name in values if name not in known]:
                raise popart_runtime_error(f"resetWeights, no tensor '{unknown[0]}' in tensors")
        self._weights.reset(values)
        if values and not self._sends_by_itself:
            self._core.weights.awaited.update(self._weights.variables)

    def modelToHost(self, filename: FileName, /) -> None:
        self._ensure_loaded("weightsToHost")
        self._weights.to_master()
        values = self._host_values("weight", "loss_scale") | self._saved_optimizer_state() | self._core.frozen
        write_once(self._distribution, "modelToHost", lambda: self._checkpoint.save(filename, values))

    def updateExternallySavedTensorLocations(self, fromLocation: FileName, toLocation: FileName, /) -> None:
        move = partial(self._checkpoint.move_data, fromLocation, toLocation)
        write_once(self._distribution, "updateExternallySavedTensorLocations", move)

    def compileAndExport(self, filename: FileName) -> None:
        self._executable.check_can_save()
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(filename)

    def saveExecutable(self, path: FileName, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        self._executable.check_can_save()
        if saveVariables:
            self._sync_for_export()
        self._executable.save(path, self._core, savePopartMetadata, saveVariables)

    def saveVariables(self, path: FileName) -> None:
        self._executable.check_can_save()
        self._sync_for_export()
        self._executable.save_variables(path, self._core)

    def loadExecutable(self, filename: FileName) -> None:
        """Replace the Program. The host keeps its values of the model's initializers."""
        program, host, seed = self._executable.load(filename, self._optimizer)
        kept = host.keys() & {tensor.name for tensor in self._checkpoint.proto.graph.initializer}
        self._adopt(program, host | {name: self._core.host[name] for name in kept}, seed)

    def setRandomSeed(self, seedValue: int) -> None:
        self._ensure_loaded("setRandomSeedFromHost(uint64_t)")
        self._randomness.set_seed(seedValue)

    def getRandomSeed(self) -> int:
        self._ensure_loaded("getRandomSeedToHost(uint64_t)")
        return self._randomness.seed()

    def getRNGState(self) -> list[int]:
        self._ready_rng_state("get")
        return [] if self._synthetic else self._randomness.state()

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        self._ready_rng_state("set")
        if not self._synthetic:
            self._randomness.set_state(rngValue)

    def getInfo(self, tensorId: str, /) -> TensorInfo:
        type = tensor_types(self._core.program, self._ports).get(tensorId)
        if type is None:
            raise popart_exception(f"No Ir::Tensor with TensorId '{tensorId}' in this session. Anchor it to keep it.")
        return TensorInfo._of(type)

    def _tensor_ids(self) -> set[str]:
        return set(tensor_types(self._core.program, self._ports))

    def getIr(self) -> Program:
        return self._core.program

    def _serializeIr(self, format: IrSerializationFormat) -> str:
        return serialised(self._core.program)

    def getCycleCount(self, id: str = "") -> NoReturn:
        if not self._options.instrumentWithHardwareCycleCounter:
            raise popart_runtime_error(
                "SessionOption 'instrumentWithHardwareCycleCounter' must be set to true in order to measure cycle count"
            )
        raise _poplar_only("getCycleCount", "the cycles that an IPU counted")

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        self._check_has_reports()
        return summary_report(self)

    def getReport(self) -> NoReturn:
        self._check_has_reports()
        raise _poplar_only("getReport", "Poplar's profile")

    def getSerializedGraph(self) -> NoReturn:
        raise _poplar_only("getSerializedGraph", "Poplar's graph")

    def _sync_for_export(self) -> None:
        if self._core.device.is_weightless:
            weightless.refuse("save")
        if self._optimizer is not None and self._core.runs != self._exported_runs:
            self._weights.to_master()
            self._exported_runs = self._core.runs

    def _check_has_reports(self) -> None:
        if self._executable.deserialized:
            raise popart_runtime_error(
                "Unable to get reports when using a cached executable. Turn enableEngineCaching off, or use "
                "poprep.report(session)."
            )

    def _ensure_loaded(self, call: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"Devicex::prepare() must be called before Devicex::{call} is called.")
        if self._device._loaded is not self._identity:
            self.loadEngineAndConnectStreams()

    def _send_hyperparameters(self) -> None:
        if values := self._host_values("hyperparameter"):
            self._core.weights_from_host(list(values))

    def _host_values(self, *roles: Role) -> dict[str, np.ndarray]:
        return {name: self._core.host[name] for name, v in self._core.program.variables.items() if v.role in roles}

    def _saved_optimizer_state(self) -> dict[str, np.ndarray]:
        return {} if self._options.disableOptimizerStateTensorStreams else self._host_values("optimizer_state")

    def _check_weights_can_change(self, call: str) -> None:
        if self._optimizer is None and self._options.constantWeights:
            raise popart_runtime_error(
                f"Cannot call {call} when constantWeights is set. Set `constantWeights` to False in the "
                "`SessionOption`s when initialising the session to enable this behaviour."
            )

    def _ready_rng_state(self, verb: str) -> None:
        if not self._options.enableLoadAndOffloadRNGState:
            raise popart_runtime_error(
                f"Trying to {verb} the RNG state, but the session option enableLoadAndOffloadRNGState must be set to "
                "True."
            )
        self._ensure_loaded(f"{verb}RNGState")


class InferenceSession(_Session):
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, None, None, deviceInfo, inputShapeInfo, patterns, userOptions, name)

    @classmethod
    def fromIr(cls, ir: Any, deviceInfo: DeviceInfo, name: str = "fromIr") -> NoReturn:
        raise popart_exception("An InferenceSession runs ONNX models only. Run an Ir with popxl.Session(ir, device).")

    def getAllTensorIds(self) -> set[str]:
        return self._tensor_ids()

    def areHostWeightsInSync(self) -> bool:
        return self._weights.in_sync

    def markHostWeightsInSync(self) -> None:
        self._weights.in_sync = True

    def markHostWeightsOutOfSync(self) -> None:
        self._weights.in_sync = False

    def copyDeviceWeightsToHost(self) -> None:
        self._ensure_loaded("copyDeviceWeightsToHost")
        self._weights.to_master()

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        if isLoaded:
            self._ensure_loaded("setEngineIsLoaded")
        elif self._device._loaded is self._identity:
            self._device._loaded = None

    def checkInplacingAmbiguity(self) -> None:
        """An ONNX model's ops never write to their inputs, so no order of them is ambiguous."""


class TrainingSession(_Session):
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"A TrainingSession needs an optimizer such as popart.SGD, but was given {optimizer!r}.")
        super().__init__(fnModel, dataFlow, loss, optimizer, deviceInfo, inputShapeInfo, patterns, userOptions, name)
        append = partial(self._checkpoint.append_state, self._saved_optimizer_state())
        write_once(self._distribution, "session creation", append)

    def connectStreamToCallback(self, streamHandle: str, callback: Any, index: int, /) -> NoReturn:
        raise popart_exception(
            f"connectStreamToCallback gives Poplar's stream '{streamHandle}' a raw pointer, and poprep has no such "
            "streams. Use PyStepIOCallback for inputs and anchors."
        )

    def getTensorIds(self) -> set[str]:
        return self._tensor_ids()

    def updateOptimizerFromHost(self, optimizer: Optimizer, /) -> None:
        assert self._optimizer is not None
        self._optimizer._check_replacement(optimizer)
        self._optimizer = copy.deepcopy(optimizer)
        self._core.host.update(hyperparameter_values(self._core.program, optimizer, self._options))
        if self._device._loaded is self._identity:
            self._send_hyperparameters()

    def updateEngineCache(self) -> None:
        self._executable.refresh()

    def broadcastWeights(self, rootRank: int = 0) -> None:
        self._weights.broadcast(rootRank)


def _poplar_only(method: str, what: str) -> popart_exception:
    return popart_exception(
        f"{method} returns {what}, which poprep does not simulate. getSummaryReport gives poprep's own estimates."
    )
