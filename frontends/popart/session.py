"""Inference and training sessions of ONNX models."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from popart._session import executables
from popart._session.base import BaseSession
from popart._session.model_file import Checkpoint
from popart._session.source import OnnxSource
from popart.builder.tensor_settings import InputShapeInfo
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.exceptions import OutOfMemoryException as OutOfMemoryException
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.translation import step_settings
from poprep.checkpoints.optimizer_state import replace_optimizer
from poprep.files.atomic import FileName
from poprep.host import weightless
from poprep.job.together import write_once
from poprep.onnx.files import ModelSource
from poprep.onnx.importer import ImportSettings
from poprep.session.compilation import Compilation

_DEVICE_NAMES = {DeviceType.Cpu: "cpu", DeviceType.IpuModel: "ipu-model", DeviceType.Sim: "sim"}


class _Session(BaseSession):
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
        super().__init__(flow, optimizer, device, options, name)
        self._checkpoint = Checkpoint(model)
        proto, patterns = self._checkpoint.proto, copy.deepcopy(patterns or Patterns())
        patterns._check(proto)
        rules = self._optimizer._core() if self._optimizer else None
        importing = ImportSettings(
            replicas=self._options.getGlobalReplicationFactor(),
            training=rules is not None,
            constant_weights=self._options.constantWeights and rules is None,
            input_types=input_shapes._types() if input_shapes else {},
            pipelining=self._options.enablePipelining,
            strided_group_norm=self._options.groupNormStridedChannelGrouping,
            narrow_integers=self._options.enableSupportedDataTypeCasting,
        )
        step = step_settings(self._flow, self._options, loss, rules, self._settings.ipus)
        self._source = OnnxSource(proto, importing, step, self._flow, self._optimizer, patterns)
        self._compilation = Compilation(self._source, self._settings)
        self._compilation.build()
        self._start_model()

    def _start_model(self) -> None:
        graph, compilation, trains = self._source.proto.graph, self._compilation, self._optimizer is not None
        constant_weights = self._source.importing.constant_weights
        self._start(
            [x.name for x in (*graph.input, *graph.initializer)],
            constant_weights=constant_weights,
            frozen=() if constant_weights else self._source.frozen_weights(compilation.program, compilation.folded),
            model_value=self._source.model_value,
        )
        self._needs_weights_sent = trains and bool(graph.initializer) and self._synthetic is None
        self._exported_runs = 0
        self._checkpoint.release(self._host_values("weight").keys() - compilation.folded)

    def resetHostWeights(
        self, modelProtoOrFilename: ModelSource, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        """Copy an ONNX model's initializers into the master copy. Call `weightsFromHost` afterwards.

        Raise popart_exception, and change nothing, if one has another type or, without the flag, an unknown name.
        """
        self._check_weights_can_change("resetHostWeights")
        values = Checkpoint(modelProtoOrFilename).initializers()
        if not ignoreWeightsInModelWithoutCorrespondingHostWeight:
            known = self._weights.variables.keys() | self._ports.model_inputs
            if unknown := [name for name in values if name not in known]:
                raise popart_runtime_error(f"resetWeights, no tensor '{unknown[0]}' in tensors")
        self._weights.reset(values)
        if values and self._needs_weights_sent:
            self._core.weights.awaited.update(self._weights.variables)

    def modelToHost(self, filename: FileName, /) -> None:
        """Save the model as an ONNX file, with the device's weights and optimizer state. They become the master."""
        self._ensure_loaded("weightsToHost")
        self._weights.to_master()
        values = self._host_values("weight", "loss_scale") | self._saved_optimizer_state() | self._core.frozen
        write_once(self._distribution, "modelToHost", lambda: self._checkpoint.save(filename, values))

    def updateExternallySavedTensorLocations(self, fromLocation: FileName, toLocation: FileName, /) -> None:
        """Copy a file of external tensor data to a new path, which `modelToHost` writes to from now on."""
        move = partial(self._checkpoint.move_data, fromLocation, toLocation)
        write_once(self._distribution, "updateExternallySavedTensorLocations", move)

    def compileAndExport(self, filename: FileName) -> None:
        """Prepare without loading, and then `saveExecutable`. An offline device can do this."""
        self._check_can_save()
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(filename)

    def saveExecutable(self, path: FileName, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        """Write the compiled program to a file, or to `executable.popef` in a folder. It needs an IPU device.

        `loadExecutable` needs the metadata. The variables are saved as training has left them.
        """
        self._check_can_save()
        if saveVariables:
            self._sync_for_export()
        contents = self._compilation.contents(self._core.program, self._saved_variables() if saveVariables else None)
        executables.save(self._compilation, path, contents, savePopartMetadata)

    def saveVariables(self, path: FileName) -> None:
        """Write only the variables to a file, or to `variables.popef` in a folder. It needs an IPU device."""
        self._check_can_save()
        self._sync_for_export()
        executables.save_variables(self._compilation, path, self._saved_variables())

    def loadExecutable(self, filename: FileName) -> None:
        """Take the program, the optimizer's state and the seed from a file. The model's initializers stay the host's.

        Raise popart_exception, naming the differences, if it was compiled for another model or other options.
        """
        executables.load(self._compilation, self._source, filename, self._core.host)
        self._start_model()

    def _check_can_save(self) -> None:
        if not self._settings.is_hardware:
            raise popart_exception(
                f"Executables for device type {_DEVICE_NAMES[self._device.type]} cannot be saved. Use an IPU, or "
                "createOfflineIPUDevice."
            )

    def _sync_for_export(self) -> None:
        if self._core.device.is_weightless:
            weightless.refuse("save")
        if self._optimizer is not None and self._core.runs != self._exported_runs:
            self._weights.to_master()
            self._exported_runs = self._core.runs

    def _saved_optimizer_state(self) -> dict[str, np.ndarray]:
        return {} if self._options.disableOptimizerStateTensorStreams else self._host_values("optimizer_state")


class InferenceSession(_Session):
    """Runs an ONNX model, given as a path or as bytes, and returns the anchors of `dataFlow`.

        session = popart.InferenceSession("model.onnx", popart.DataFlow(1, ["y"]), device)
        session.prepareDevice()
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({"x": x}, anchors))

    `inputShapeInfo` gives the shapes that the model leaves open. Weights are constants unless
    `userOptions.constantWeights` is False.
    """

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
        """Raise popart_exception: `popxl.Session` runs an Ir."""
        raise popart_exception("An InferenceSession runs ONNX models only. Run an Ir with popxl.Session(ir, device).")

    def getAllTensorIds(self) -> set[str]:
        """Return the ids that `getInfo` knows."""
        return set(self._tensor_types())

    def areHostWeightsInSync(self) -> bool:
        """Tell whether no run has happened since the weights were last sent or fetched."""
        return self._weights.in_sync

    def markHostWeightsInSync(self) -> None:
        """Make `areHostWeightsInSync` true, without a transfer."""
        self._weights.in_sync = True

    def markHostWeightsOutOfSync(self) -> None:
        """Make `areHostWeightsInSync` false."""
        self._weights.in_sync = False

    def copyDeviceWeightsToHost(self) -> None:
        """Fetch the device's weights into the master copy, and for `readWeights`."""
        self._ensure_loaded("copyDeviceWeightsToHost")
        self._weights.to_master()

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """With False, make the next use load the program again, which restarts the seeds. True changes nothing."""
        if not isLoaded and self._device._loaded is self._identity:
            self._device._loaded = None

    def checkInplacingAmbiguity(self) -> None:
        """Do nothing: an ONNX model's ops never write to their inputs, so no order of them is ambiguous."""


class TrainingSession(_Session):
    """Trains an ONNX model, given as a path or as bytes. `loss` is the id of a tensor with one element.

        session = popart.TrainingSession("model.onnx", popart.DataFlow(10, ["loss"]), "loss", optimizer, device)
        session.prepareDevice()
        session.weightsFromHost()
        session.run(popart.PyStepIO({"x": ten_batches}, session.initAnchorArrays()))
        session.modelToHost("trained.onnx")

    `inputShapeInfo` gives the shapes that the model leaves open. A model from `modelToHost` brings the optimizer's
    state with it.
    """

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
        """Raise popart_exception: there are no Poplar streams. Use a PyStepIOCallback."""
        raise popart_exception(
            f"connectStreamToCallback gives Poplar's stream '{streamHandle}' a raw pointer, and poprep has no such "
            "streams. Use PyStepIOCallback for inputs and anchors."
        )

    def getTensorIds(self) -> set[str]:
        """Return the ids that `getInfo` knows, gradients and the optimizer's tensors among them."""
        return set(self._tensor_types())

    def updateOptimizerFromHost(self, optimizer: Optimizer, /) -> None:
        """Use this optimizer's values from the next run on, and keep the state.

        Raise popart_exception if it differs in anything but values that are not const.
        """
        assert self._optimizer is not None
        self._optimizer._check_replacement(optimizer)
        replace_optimizer(self._core, optimizer._core())
        self._optimizer = copy.deepcopy(optimizer)
        self._compilation.use_optimizer(self._core, optimizer._core(), self._device._loaded is self._identity)

    def updateEngineCache(self) -> None:
        """Look in the executable cache again, for a file that another process has written since."""
        self._compilation.refresh()

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give every instance the master copy of instance `rootRank`. Call `weightsFromHost` afterwards."""
        self._weights.broadcast(rootRank)
