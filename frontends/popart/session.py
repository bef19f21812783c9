"""Inference and training sessions."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import onnx

from ipusim.errors import popart_exception
from popart.compilation import compile_model
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.placement import distribution_for
from popart.stepio import PyStepIO, PyWeightsIO
from poprep.session import SessionCore
from poprep.session.agreement import exchange
from poprep.training.seeds import SEED_NAME
from poprep.training.step import anchor_stream


class _Session:
    def __init__(
        self, model: bytes, flow: DataFlow, options: SessionOptions, loss: str | None, optimizer: Optimizer | None
    ) -> None:
        distribution = distribution_for(options)
        program, host = compile_model(onnx.load_from_string(model), flow, options, loss, optimizer)
        self._core = SessionCore(program, host, distribution)
        self._flow = flow
        self._accumulation = options.accumulationFactor if options.enableGradientAccumulation else 1
        self._staged: dict[str, np.ndarray] = {}

    def prepareDevice(self) -> None:
        self.setRandomSeed(exchange(self._core.distribution, time.time_ns())[0])
        self._core.weights_from_host()

    def setRandomSeed(self, seedValue: int) -> None:
        if SEED_NAME in self._core.host:
            self._core.host[SEED_NAME] = np.array([seedValue], "<u8").view(np.uint32)
            self._core.weights_from_host([SEED_NAME])

    def weightsFromHost(self) -> None:
        self._core.weights_from_host([name for name in self._core.host if name != SEED_NAME])

    def weightsToHost(self) -> None:
        self._staged = self._core.weights_to_host()

    def readWeights(self, weightsIo: PyWeightsIO, /) -> None:
        for name in weightsIo._weights.keys() & self._staged.keys():
            weightsIo._weights[name][...] = self._staged[name]

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name, anchor in self._flow._anchors.items():
            type = self._core.program.streams[anchor_stream(name)].type
            leading = [length for length in self._leading_shape(anchor._kind == "all") if length > 1]
            arrays[name] = np.empty((*leading, *type.shape), type.dtype)
        return arrays

    def run(self, stepio: PyStepIO) -> None:
        inputs = {}
        for name, stream in self._core.program.streams.items():
            if stream.direction == "in":
                if name not in stepio._inputs:
                    raise popart_exception(f"No tensor {name} provided in PyStepIO's inputs.")
                inputs[name] = self._by_transfer(name, stepio._inputs[name], True)
        outputs = {
            anchor_stream(name): self._by_transfer(anchor_stream(name), stepio._outputs[name], anchor._kind == "all")
            for name, anchor in self._flow._anchors.items()
        }
        self._core.run(inputs, outputs)

    def _leading_shape(self, every_micro_batch: bool) -> tuple[int, int, int]:
        replicas = len(self._core.distribution.visible)
        return (self._flow._batches, self._accumulation, replicas) if every_micro_batch else (1, 1, replicas)

    def _by_transfer(self, stream: str, array: np.ndarray, every_micro_batch: bool) -> np.ndarray:
        type = self._core.program.streams[stream].type
        batches, accumulation, replicas = self._leading_shape(every_micro_batch)
        if array.size != batches * accumulation * replicas * type.size:
            raise popart_exception(
                f"Unexpected number of input elements for Tensor {stream}: got {array.size}, expected {batches} "
                f"batches x {accumulation} micro-batches x {replicas} replicas x {type.size}."
            )
        return array.reshape(batches * accumulation, replicas, *type.shape)


class InferenceSession(_Session):
    def __init__(self, fnModel: bytes, dataFlow: DataFlow, deviceInfo: DeviceInfo, *, userOptions: Any = None) -> None:
        super().__init__(fnModel, dataFlow, userOptions or SessionOptions(), None, None)


class TrainingSession(_Session):
    def __init__(
        self,
        fnModel: bytes,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        *,
        userOptions: Any = None,
    ) -> None:
        super().__init__(fnModel, dataFlow, userOptions or SessionOptions(), loss, optimizer)
