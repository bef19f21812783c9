"""The PopART session of a recorded model, and where its Program comes from: the compiler, the cache or a file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

import popart
from ipusim.graph import Ir
from ipusim.program import Program
from popart._session.base import BaseSession
from popart._session.caching import CacheClient
from popart._session.compilation import compile_imported, hyperparameter_values, initial_optimizer_state
from popart._session.placement import ipus_per_replica
from poprep.custom import CustomOp
from poprep.storage.identity import Identity, array_digest, digest
from poprep.training.sharding import filled
from poptorch._recording.host_call import HostCall
from poptorch._recording.model import Recording
from poptorch.poptorch_core import Error

if TYPE_CHECKING:
    from poprep.storage.executable_file import Executable

_FILLED_ROLES = ("accumulator", "loss_scale", "seed", "rng_state")


class RecordedSession(BaseSession):
    """Runs a Recording. Its weights start as the recording's, and its optimizer's state starts afresh."""

    _executable: _RecordedExecutable

    def __init__(
        self,
        recording: Recording,
        flow: popart.DataFlow,
        optimizer: popart.Optimizer | None,
        device: popart.DeviceInfo,
        options: popart.SessionOptions,
        name: str,
        saved: Executable | None,
    ) -> None:
        super().__init__(flow, optimizer, device, options, name)
        self._executable = _RecordedExecutable(self, recording)
        found = self._executable.find(saved)
        if found and found.program:
            program, self._defaults = found.program, dict(found.defaults)
            host = self._initial_values(program, {x.id: x.data for x in recording.model.ir.variables()})
        else:
            self._executable._note_compiling()
            ipus = ipus_per_replica(self._options, device)
            program, host = compile_imported(recording.model, flow, self._options, recording.loss, optimizer, ipus)
            plain = [name for name, variable in program.variables.items() if variable.role in _FILLED_ROLES]
            self._defaults = {name: host[name].flat[0].item() if host[name].size else 0 for name in plain}
        self._adopt(program, host)

    def contents(self) -> Executable:
        """Return what a file holds of the session. A Program that calls Python functions cannot be stored."""
        iterations = self._flow.batchesPerStep() * self.accumulationFactor
        executable = self._executable._describe(self._core.program, iterations, self._optimizer is not None)
        program = None if self._executable.calls_host else executable.program
        return replace(executable, program=program, defaults=self._defaults)

    def _fill_cache(self) -> None:
        self._executable.fill_cache(self.contents)

    def _initial_values(self, program: Program, weights: dict[str, Any]) -> dict[str, np.ndarray]:
        values = self._defaults | weights
        if self._optimizer:
            values |= initial_optimizer_state(weights, self._optimizer, self._options)
            values |= hyperparameter_values(program, self._optimizer, self._options)
        return {name: filled(variable, values[name]) for name, variable in program.variables.items()}


class _RecordedExecutable(CacheClient):
    def __init__(self, session: RecordedSession, recording: Recording) -> None:
        super().__init__(session._options, session._device, session._distribution)
        ir, flow, optimizer = recording.model.ir, session._flow, session._optimizer
        ops = [node.op for graph in ir.graphs.values() for node in graph.nodes]
        self.calls_host = any(isinstance(op, HostCall) for op in ops)
        self._is_custom = any(isinstance(op, CustomOp) for op in ops)
        if self.calls_host:
            self.folder = None
        self._facts = {
            "the model and its arguments": digest(*_lines(ir)),  # Compiling edits the Graph, so this cannot wait.
            "the outputs": digest(repr([flow.batchesPerStep(), [(x, flow.art(x)) for x in flow.anchors()]])),
            "the optimizer": f"{optimizer._hash():016x}" if optimizer else "",
        }

    @cached_property
    def identity(self) -> Identity:
        return Identity(self._common_facts(self._is_custom) | self._facts)

    def find(self, saved: Executable | None) -> Executable | None:
        """Return the user's file if one is given, or else what the cache holds."""
        if saved:
            assert saved.identity
            if differences := saved.identity.differences(self.identity):
                raise Error(
                    f"The executable was compiled for another model or other options. These differ: "
                    f"{', '.join(differences)}. Wrap the model as it was then, or let it compile."
                )
            self.deserialized = saved.program is not None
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
