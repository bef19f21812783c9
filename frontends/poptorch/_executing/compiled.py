"""One compiled program on its device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ipusim.site import MAIN
from popart._session.inspection import tensor_types
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import Optimizer
from poptorch._arguments import Arguments
from poptorch._executing import devices
from poptorch._executing.results import data_flow, joined, results
from poptorch._executing.session import RecordedSession, Source
from poptorch._executing.settings import session_options
from poptorch._recording.interface import Interface
from poptorch.options import Options


class Compiled:
    """Without an optimizer it makes no update. It holds no values until its executor sends them."""

    def __init__(self, source: Source, interface: Interface, options: Options, rules: Optimizer | None) -> None:
        self.options, self.facts, self.trains = options, source.facts, rules is not None
        self._names = list(source.tensor_names)
        self.device = devices.device_for(options, interface.layout.ipus)
        settings = session_options(options, interface.layout, self.trains)
        name = options.toDict().get("model_name", "training" if self.trains else "inference")
        self.session = RecordedSession(source, data_flow(interface, options), rules, self.device, settings, name)
        self.session.prepareDevice(loadEngine=False)
        self.core = self.session._core
        variables, self._rules = self.core.program.variables, rules
        self.fresh = {name: self.core.host[name] for name, x in variables.items() if x.role != "weight"}
        """The values with which the optimizer's state starts."""
        written = self.core.program.entries[MAIN].writes if self.core.program.entries else ()
        self.changing = [name for name in written if name in variables and variables[name].role == "weight"]
        """The weights that a run changes."""
        self.anchored: dict[str, torch.Tensor] = {}
        self.is_attached = False

    @property
    def has_seed(self) -> bool:
        return reserved.SEED in self.core.program.variables

    def attach(self) -> None:
        """Take the IPUs, and load the program."""
        devices.attach(self.device, self.options)
        self.session.loadEngineAndConnectStreams()
        self.is_attached = True

    def detach(self) -> None:
        """Release the IPUs."""
        self.device.detach()
        self.is_attached = False

    @property
    def random_state(self) -> list[int]:
        """The seed, followed by the two words that drive stochastic rounding if that is on. It needs `has_seed`."""
        rounding = self.core.weights_to_host(self._rounding).get(reserved.ROUNDING_STATE, np.empty(0))
        return [self.session._randomness.seed(), *rounding.tolist()]

    @random_state.setter
    def random_state(self, state: Sequence[int]) -> None:
        self.session.setRandomSeed(state[0])
        if len(state) > 2:
            self.core.weights.store({name: np.array(state[1:3], np.uint32) for name in self._rounding})
            self.core.weights_from_host(self._rounding)

    @property
    def _rounding(self) -> list[str]:
        return [name for name in self.core.host if name == reserved.ROUNDING_STATE]

    def run(self, interface: Interface, arguments: Arguments) -> Any:
        """Do one call's batches, and return the results."""
        ports = self.session._ports
        outputs = {port.stream: np.zeros(port.run_shape, port.type.dtype) for port in ports.anchors}
        if self.session._synthetic is not None:
            self.core.run(self.session._synthetic, {})
        else:
            paths = {name: path for path, name in interface.inputs.items()}
            self.core.run(
                {x.stream: arguments.split(paths[x.name], x.type.shape, self.options) for x in ports.inputs}, outputs
            )
        arrays: Mapping[str, np.ndarray] = {port.name: outputs[port.stream] for port in ports.anchors}
        for path, name in interface.written_inputs.items():
            arguments.write_back(path, arrays[name], self.options)
        self.anchored = {key: joined(arrays[anchor[0]]) for key, anchor in self.options.anchored_tensors.items()}
        return results(interface, arrays)

    def use_settings(self, rules: Optimizer) -> bool:
        """Use this optimizer's values, which differ in nothing that is compiled in. Tell whether they are new."""
        is_new, self._rules = rules is not self._rules, rules
        if is_new:
            self.session.use_settings(rules)
        return is_new

    def tensor_names(self) -> list[str]:
        """Return the names that `anchorTensor` takes."""
        program, trained = self.core.program, self._rules.specific if self._rules else ()
        gradients = [name for name in tensor_types(program, self.session._ports) if name.startswith(reserved.GRADIENT)]
        gradients = [name for name in gradients if name.removeprefix(reserved.GRADIENT) in self._names]
        of_weights = [prefix + name for name in trained for prefix in (reserved.GRADIENT, reserved.UPDATED_VAR)]
        return list(dict.fromkeys([*self._names, *program.variables, *of_weights, *gradients]))
