"""A recording, or else a saved executable, as the source of a compilation."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ipusim.arrays import zeros
from ipusim.program import Program
from ipusim.state import Variable
from poprep.compiler.optimizers.base import Optimizer
from poprep.compiler.training.settings import StepSettings
from poprep.files.digests import array_digest, digest
from poprep.host.weightless import is_weightless, placeholder
from poprep.session.compilation import CUSTOM_OPS_FACT
from poprep.session.settings import Settings
from poprep.session.sources import Built, Source, compile_step, ir_digest, uses_custom_ops
from poptorch._executing.results import data_flow
from poptorch._recording.host_call import HostCall
from poptorch._recording.model import Recording
from poptorch.options import Options

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

_OWN_FACTS = ("the model and its arguments", "the outputs", "the optimizer")


def optimizer_digest(rules: Optimizer) -> str:
    """It is equal, in any process, for optimizers that give the same Program."""
    return hashlib.sha256(repr(sorted(rules.compiled_in().items())).encode()).digest()[7::-1].hex()


@dataclass
class TorchSource(Source):
    """Its weights are zeros until the executor sends them."""

    facts: Mapping[str, str] = field(default_factory=dict)
    tensor_names: Collection[str] = ()
    has_custom_ops: bool = False
    is_storable: bool = True
    recording: Recording | None = None
    saved: tuple[Executable, Path] | None = None
    step: StepSettings = field(default_factory=StepSettings)

    @staticmethod
    def of(recording: Recording, options: Options, optimizer: str | None) -> TorchSource:
        ir, flow = recording.model.ir, data_flow(recording.interface, options)
        constants = [array_digest(x.data) for x in ir.tensors.values() if x.is_constant and x.data is not None]
        outputs = digest(repr([flow.batchesPerStep(), [(x, flow.art(x)) for x in flow.anchors()]]))
        facts = zip(_OWN_FACTS, (digest(ir_digest(ir), *constants, recording.loss or ""), outputs, optimizer or ""))
        names = [name for name, x in recording.model.tensors.items() if not x.is_constant]
        calls_host = any(isinstance(node.op, HostCall) for graph in ir.graphs.values() for node in graph.nodes)
        return TorchSource(dict(facts), names, uses_custom_ops(ir), not calls_host, recording)

    @staticmethod
    def of_file(saved: Executable, path: Path, tensor_names: Collection[str]) -> TorchSource:
        assert saved.identity
        facts = saved.identity.facts
        own = {key: facts[key] for key in _OWN_FACTS}
        return TorchSource(own, tensor_names, CUSTOM_OPS_FACT in facts, saved=(saved, path))

    def compile(self, settings: Settings) -> Built:
        assert self.recording
        program, host, *_ = compile_step(self.recording.model, self.step, settings)
        return Built(program, host | {name: _zeros(x) for name, x in program.variables.items() if x.role == "weight"})

    def values(self, program: Program) -> dict[str, np.ndarray]:
        """Some optimizers' state starts from the weights."""
        variables = self.recording.model.ir.variables() if self.recording else ()
        recorded = {x.id: x.data for x in variables if x.data is not None}
        weights = [x for x in program.variables.values() if x.role == "weight"]
        return {x.name: recorded[x.name] if x.name in recorded else _zeros(x) for x in weights}

    def host_value(self, variable: Variable, value: np.ndarray) -> np.ndarray:
        return _zeros(variable)

    def release(self) -> None:
        """Let go of the recording and of the model's memory, which it views."""
        if self.recording:
            self.recording.model.ir.dismantle()
        self.recording = self.saved = None


def _zeros(variable: Variable) -> np.ndarray:
    return (placeholder if is_weightless() else zeros)(variable.host_shape, variable.type.dtype)
