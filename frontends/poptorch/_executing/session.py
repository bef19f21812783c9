"""The PopART session of a recorded model, and where its Program comes from: the compiler, the cache or a file."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

import popart
from ipusim.arrays import zeros
from ipusim.graph import Ir
from ipusim.program import Program
from popart._session.base import BaseSession
from popart._session.caching import CacheClient
from popart._session.compilation import compile_imported, hyperparameter_values, initial_optimizer_state
from popart._session.placement import ipus_per_replica
from poprep.compiler.custom import CustomOp
from poprep.compiler.optimizers.base import Optimizer
from poprep.compiler.training.sharding import filled
from poprep.files.digests import array_digest, digest
from poprep.session.identity import Identity
from poptorch._executing.results import data_flow
from poptorch._recording.host_call import HostCall
from poptorch._recording.model import Recording
from poptorch.options import Options
from poptorch.poptorch_core import Error

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

_FILLED_ROLES = ("accumulator", "loss_scale", "seed", "rng_state")
_OWN_FACTS = ("the model and its arguments", "the outputs", "the optimizer")


def optimizer_digest(rules: Optimizer) -> str:
    """It is equal, in any process, for optimizers that give the same Program."""
    return hashlib.sha256(repr(sorted(rules.compiled_in().items())).encode()).digest()[7::-1].hex()


@dataclass
class Source:
    """What a Program comes from: a recording, or else a file."""

    facts: Mapping[str, str]
    """With an executor's options, they decide the Program."""
    tensor_names: Collection[str]
    recording: Recording | None = None
    saved: Executable | None = None
    calls_host: bool = False
    has_custom_ops: bool = False

    @staticmethod
    def of(recording: Recording, options: Options, optimizer: str | None) -> Source:
        ir, flow = recording.model.ir, data_flow(recording.interface, options)
        ops = [node.op for graph in ir.graphs.values() for node in graph.nodes]
        outputs = digest(repr([flow.batchesPerStep(), [(x, flow.art(x)) for x in flow.anchors()]]))
        facts = dict(zip(_OWN_FACTS, (digest(*_lines(ir), recording.loss or ""), outputs, optimizer or "")))
        names = [name for name, x in recording.model.tensors.items() if not x.is_constant]
        calls_host, is_custom = (any(isinstance(op, kind) for op in ops) for kind in (HostCall, CustomOp))
        return Source(facts, names, recording, None, calls_host, is_custom)

    @staticmethod
    def of_file(saved: Executable, tensor_names: Collection[str]) -> Source:
        assert saved.identity
        facts = saved.identity.facts
        own = {key: facts[key] for key in _OWN_FACTS}
        return Source(own, tensor_names, saved=saved, has_custom_ops="the custom ops' code" in facts)

    def release(self) -> None:
        """Let go of the model's memory, which the Graph's variables view. Only the collector would free the Graph."""
        if self.recording:
            for variable in self.recording.model.ir.variables():
                variable.data = None


class _Rules:
    def __init__(self, rules: Optimizer) -> None:
        self._core = lambda: rules


class RecordedSession(BaseSession):
    """Runs a Source. Its weights are zeros until the executor stores them, and its optimizer's state starts afresh."""

    _executable: _RecordedExecutable

    def __init__(
        self,
        source: Source,
        flow: popart.DataFlow,
        rules: Optimizer | None,
        device: popart.DeviceInfo,
        options: popart.SessionOptions,
        name: str,
    ) -> None:
        optimizer: Any = rules and _Rules(rules)
        super().__init__(flow, optimizer, device, options, name)
        self._executable = _RecordedExecutable(self, source)
        found = self._executable.find(source.saved)
        if found and found.program:
            program, self._defaults = found.program, dict(found.defaults)
            host = self._initial_values(program, source)
        else:
            recording = source.recording
            assert recording
            self._executable._note_compiling()
            ipus = ipus_per_replica(self._options, device)
            program, host = compile_imported(recording.model, flow, self._options, recording.loss, optimizer, ipus)
            plain = [name for name, variable in program.variables.items() if variable.role in _FILLED_ROLES]
            self._defaults = {name: host[name].flat[0].item() if host[name].size else 0 for name in plain}
        self._adopt(program, host | _zero_weights(program))

    def contents(self) -> Executable:
        """Return what a file holds of the session. A Program that calls Python functions cannot be stored."""
        iterations = self._flow.batchesPerStep() * self.accumulationFactor
        executable = self._executable._describe(self._core.program, iterations, self._optimizer is not None)
        program = None if self._executable.calls_host else executable.program
        return replace(executable, program=program, defaults=self._defaults)

    def use_settings(self, rules: Optimizer) -> None:
        self._optimizer = optimizer = _Rules(rules)  # type: ignore[assignment]
        self._core.traits = replace(self._core.traits, optimizer=rules)
        self._core.host.update(hyperparameter_values(self._core.program, optimizer, self._options))  # type: ignore[arg-type]
        self._send_hyperparameters()

    def _fill_cache(self) -> None:
        self._executable.fill_cache(self.contents)

    def _initial_values(self, program: Program, source: Source) -> dict[str, np.ndarray]:
        weights: dict[str, Any] = _zero_weights(program)
        weights |= {x.id: x.data for x in source.recording.model.ir.variables()} if source.recording else {}
        values = self._defaults | dict.fromkeys(weights, 0)
        if self._optimizer:
            values |= initial_optimizer_state(weights, self._optimizer, self._options)
            values |= hyperparameter_values(program, self._optimizer, self._options)
        return {name: filled(variable, values[name]) for name, variable in program.variables.items()}


def _zero_weights(program: Program) -> dict[str, np.ndarray]:
    return {name: zeros(x.host_shape, x.type.dtype) for name, x in program.variables.items() if x.role == "weight"}


class _RecordedExecutable(CacheClient):
    def __init__(self, session: RecordedSession, source: Source) -> None:
        super().__init__(session._options, session._device, session._distribution)
        self.calls_host, self._is_custom, self._facts = source.calls_host, source.has_custom_ops, source.facts
        if self.calls_host:
            self.folder = None

    @cached_property
    def identity(self) -> Identity:
        return Identity(self._common_facts(self._is_custom) | dict(self._facts))

    def find(self, saved: Executable | None) -> Executable | None:
        """Return the user's file if one is given, or else what the cache holds."""
        if saved:
            assert saved.identity
            if differences := saved.identity.differences(self.identity):
                raise Error(
                    f"The executable was compiled for other options. These differ: {', '.join(differences)}. Wrap the "
                    "model as it was then, or let it compile."
                )
            self.deserialized, self.folder = True, None
            return saved
        for path, executable in self._lookup(lambda folded: self.identity):
            self._note_loaded(path)
            self.found = path
            return executable
        return None


def _lines(ir: Ir) -> Iterator[str]:
    """Describe all that shapes the Program, in the same words in every process."""
    for x in ir.tensors.values():
        if x.variable:
            yield f"{x!r} {x.variable.grouping.group_of.tolist()} {x.variable.all_replicas}"
        elif x.data is not None:
            yield f"{x.id} {array_digest(x.data)}"
    for graph in ir.graphs.values():
        yield f"{graph!r} {graph.inputs} {graph.outputs}"
        for node in graph.nodes:
            site, notes = node.site, {key: note for key, note in node.notes.items() if key != "onnx"}
            yield f"{node!r} {node.op!r} {site.ipu} {site.stage} {site.phase} {notes}"
