"""A model that has been compiled: its session, and running it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import popart
from popart._session.inspection import tensor_types
from poprep import reserved
from poprep.onnx.marks import Sharing
from poptorch._arguments import Arguments
from poptorch._executing import devices, optimizers, staleness
from poptorch._executing.results import data_flow, joined, results
from poptorch._executing.session import RecordedSession
from poptorch._executing.settings import session_options
from poptorch._executing.transfers import Transfers
from poptorch._recording.model import record
from poptorch._weights import named_tensors, weights_of
from poptorch.enums import ConnectionType
from poptorch.options import Options
from poptorch.poptorch_core import Error, _as_errors

if TYPE_CHECKING:
    from poprep.storage.executable_file import Executable


class Compiled:
    """Without an optimizer it does inference."""

    def __init__(
        self,
        module: torch.nn.Module,
        options: Options,
        optimizer: Any,
        sharings: Mapping[str, Sharing],
        arguments: Arguments,
        saved: Executable | None,
    ) -> None:
        self.options, training = options, optimizer is not None
        staleness.refresh(named_tensors(module).values())
        if unknown := sorted(set(options._updatable_buffers) - {x for x, _ in module.named_buffers("", True, False)}):
            raise Error(f"updatableNamedBuffers names {unknown}, but the model has no such buffers.")
        with _as_errors():
            weights = weights_of(module, options._total_replicas, sharings)
        recording = record(module, weights, arguments, options, training)
        self.example = arguments.without_data()
        self.arguments = Arguments(inspect.signature(module.forward), *self.example)
        self.trained = {x.name: x.tensor for x in weights if training and x.is_trained}
        self.changing = [x.name for x in weights if x.name in self.trained or x.name in recording.written_weights]
        self._names = [name for name, x in recording.model.tensors.items() if not x.is_constant]
        with _as_errors():
            self.device = devices.device_for(options, recording.layout.ipus)
            settings = session_options(options, recording.layout, training)
            translated = self._first_optimizer(optimizer, settings) if training else None
            name = options.toDict().get("model_name", "training" if training else "inference")
            flow = data_flow(recording, options)
            self.session = RecordedSession(recording, flow, translated, self.device, settings, name, saved)
            self.session.prepareDevice(loadEngine=False)
        self.core = self.session._core
        self.recording = replace(recording, model=None)  # type: ignore[arg-type]  # The Graph holds a copy of the weights.
        self.transfers = Transfers(module, weights, self.core, recording.fixed_buffers)
        self.anchored: dict[str, torch.Tensor] = {}
        self.is_attached = False
        self._has_attached = False
        self._random_state: list[int] | None = [options.random_seed % 2**64] if options.exists("random_seed") else None
        """What to give the device when it next attaches."""

    @property
    def is_offline(self) -> bool:
        return self.options.connection_type == ConnectionType.Never

    def attach(self) -> None:
        """Load the program and the host's weights. The optimizer's state and the random numbers go on as they were."""
        devices.attach(self.device, self.options)
        self.session.loadEngineAndConnectStreams()
        if not self._has_attached:
            self.core.weights_from_host(sorted(self.session._weights.variables.keys() - self.transfers.weights.keys()))
        self.transfers.send()
        self.is_attached = self._has_attached = True
        if self._random_state:
            self.random_state = self._random_state

    def detach(self) -> None:
        """Release the IPUs."""
        self._random_state = self.random_state
        self.device.detach()
        self.is_attached = False

    @property
    def random_state(self) -> list[int]:
        """The seed, followed by the two words that drive stochastic rounding if that is on."""
        randomness = self.session._randomness
        if not self.is_attached:
            return self._random_state or []
        if not randomness.has_seed:
            return (self._random_state or [0])[:1]
        return [
            randomness.seed(),
            *self.core.weights_to_host(self._rounding).get(reserved.ROUNDING_STATE, np.empty(0)).tolist(),
        ]

    @random_state.setter
    def random_state(self, state: Sequence[int]) -> None:
        self._random_state = list(state)
        if self.is_attached and self.session._randomness.has_seed:
            self.session.setRandomSeed(state[0])
            if len(state) > 2:
                self.core.weights.store({name: np.array(state[1:3], np.uint32) for name in self._rounding})
                self.core.weights_from_host(self._rounding)

    @property
    def _rounding(self) -> list[str]:
        return [name for name in self.core.host if name == reserved.ROUNDING_STATE]

    def run(self, arguments: Arguments) -> Any:
        """Do one call's batches, and return the results."""
        ports, recording = self.session._ports, self.recording
        outputs = {port.stream: np.zeros(port.run_shape, port.type.dtype) for port in ports.anchors}
        if self.session._synthetic is not None:
            self.core.run(self.session._synthetic, {})
        else:
            paths = {name: path for path, name in recording.inputs.items()}
            self.core.run(
                {x.stream: arguments.split(paths[x.name], x.type.shape, self.options) for x in ports.inputs}, outputs
            )
        arrays = {port.name: outputs[port.stream] for port in ports.anchors}
        for path, name in recording.written_inputs.items():
            arguments.write_back(path, arrays[name], self.options)
        self.anchored = {key: joined(arrays[anchor[0]]) for key, anchor in self.options.anchored_tensors.items()}
        return results(recording, arrays)

    def replace_optimizer(self, optimizer: Any) -> None:
        """Use this optimizer's values from the next call on. Which of them are const was settled by the first."""
        self.session._replace_optimizer(optimizers.translate(optimizer, self.trained, self._variable_settings))

    def tensor_names(self) -> list[str]:
        """Return the names that `anchorTensor` takes."""
        program = self.core.program
        gradients = [name for name in tensor_types(program, self.session._ports) if name.startswith(reserved.GRADIENT)]
        gradients = [name for name in gradients if name.removeprefix(reserved.GRADIENT) in self._names]
        of_weights = [prefix + name for name in self.trained for prefix in (reserved.GRADIENT, reserved.UPDATED_VAR)]
        return list(dict.fromkeys([*self._names, *program.variables, *of_weights, *gradients]))

    def _first_optimizer(self, optimizer: Any, settings: popart.SessionOptions) -> popart.Optimizer:
        optimizers.warn_of_ignored(optimizer, self.trained, self.options._relaxed)
        self._variable_settings = optimizers.variable_settings(optimizer, settings.automaticLossScalingSettings.enabled)
        optimizers.warn_of_clipping(optimizer, settings)
        if any(group.get("nesterov") for group in optimizer.param_groups):
            # With the Post strategy, PopART's look-ahead uses the sum of the gradients where PyTorch's has their mean.
            settings.meanAccumulationAndReplicationReductionStrategy = popart.MeanReductionStrategy.Running
        return optimizers.translate(optimizer, self.trained, self._variable_settings)
