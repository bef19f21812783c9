"""One compiled program on its device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ipusim.site import MAIN
from popart.translation import check_options, prepare, session_settings, step_settings
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import Optimizer
from poprep.compiler.training.anchors import anchor_stream
from poprep.reports.review import answer_request
from poprep.session.compilation import Compilation
from poprep.session.seeds import current_seed, restart_seeds
from poptorch._arguments import Arguments
from poptorch._executing import devices
from poptorch._executing.results import data_flow, joined, results
from poptorch._executing.settings import session_options
from poptorch._executing.source import TorchSource
from poptorch._recording.interface import Interface
from poptorch.options import Options
from poptorch.poptorch_core import Error


class OtherOptions(Error):
    """A saved executable was compiled for other options than the executor has."""


class Compiled:
    """Without an optimizer it makes no update. It holds no values until its executor sends them."""

    def __init__(self, source: TorchSource, interface: Interface, options: Options, rules: Optimizer | None) -> None:
        self.options, self.facts, self.trains = options, source.facts, rules is not None
        self._names = list(source.tensor_names)
        self.device = devices.device_for(options, interface.layout.ipus)
        name = options.toDict().get("model_name", "training" if self.trains else "inference")
        given = session_options(options, interface.layout, self.trains)
        check_options(given)
        settings = session_settings(given, self.device, name)
        loss = source.recording.loss if source.recording else None
        source.step = step_settings(data_flow(interface, options), given, loss, rules, settings.ipus)
        self.compilation = Compilation(source, settings)
        if not source.saved:
            self.compilation.build()
        elif differences := self.compilation.differences(source.saved[0]):
            raise OtherOptions(
                f"The executable was compiled for other options. These differ: {', '.join(differences)}. Wrap the "
                "model as it was then, or let it compile."
            )
        else:
            self.compilation.load(*source.saved)
        self.core = self.compilation.start()
        answer_request(self.core)
        prepare(self.core, settings, given, self.device)
        if not source.saved:
            self.compilation.fill_cache(self.core.program)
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
        self.device = devices.attach(self.device, self.options)
        self.compilation.load_engine(self.core)
        self.is_attached = True

    def detach(self) -> None:
        """Release the IPUs."""
        self.device.detach()
        self.is_attached = False

    @property
    def random_state(self) -> list[int]:
        """The seed, followed by the two words that drive stochastic rounding if that is on. It needs `has_seed`."""
        rounding = self.core.weights_to_host(self._rounding).get(reserved.ROUNDING_STATE, np.empty(0))
        return [current_seed(self.core), *rounding.tolist()]

    @random_state.setter
    def random_state(self, state: Sequence[int]) -> None:
        restart_seeds(self.core, state[0])
        if len(state) > 2:
            self.core.weights.store({name: np.array(state[1:3], np.uint32) for name in self._rounding})
            self.core.weights_from_host(self._rounding)

    @property
    def _rounding(self) -> list[str]:
        return [name for name in self.core.host if name == reserved.ROUNDING_STATE]

    def run(self, interface: Interface, arguments: Arguments) -> Any:
        """Do one call's batches, and return the results."""
        step, streams = self.compilation.source.step, self.core.program.streams
        replicas = len(self.core.distribution.visible)
        types = {name: streams[anchor_stream(name)].type for name in step.anchors}
        arrays = {
            name: np.zeros((math.prod(step.transfers(name)), replicas, *type.shape), type.dtype)
            for name, type in types.items()
        }
        if self.compilation.synthetic is not None:
            self.core.run(self.compilation.synthetic, {})
        else:
            used = {name: path for path, name in interface.inputs.items() if name in streams}
            inputs = {x: arguments.split(path, streams[x].type.shape, self.options) for x, path in used.items()}
            self.core.run(inputs, {anchor_stream(name): array for name, array in arrays.items()})
        for path, name in interface.written_inputs.items():
            arguments.write_back(path, arrays[name], self.options)
        self.anchored = {key: joined(arrays[anchor[0]]) for key, anchor in self.options.anchored_tensors.items()}
        return results(interface, arrays)

    def use_settings(self, rules: Optimizer) -> bool:
        """Use this optimizer's values, which differ in nothing that is compiled in. Tell whether they are new."""
        is_new, self._rules = rules is not self._rules, rules
        if is_new:
            self.compilation.use_optimizer(self.core, rules)
        return is_new

    def tensor_names(self) -> list[str]:
        """Return the names that `anchorTensor` takes."""
        program, trained = self.core.program, self._rules.specific if self._rules else ()
        made = [y.name for x in program.entries[MAIN].region.walk() for y in x.outputs]
        gradients = [x for x in (*made, *self.compilation.source.step.anchors) if x.startswith(reserved.GRADIENT)]
        gradients = [name for name in gradients if name.removeprefix(reserved.GRADIENT) in self._names]
        of_weights = [prefix + name for name in trained for prefix in (reserved.GRADIENT, reserved.UPDATED_VAR)]
        return list(dict.fromkeys([*self._names, *program.variables, *of_weights, *gradients]))
