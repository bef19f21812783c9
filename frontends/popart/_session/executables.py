"""Where a session's Program comes from, the compiler or a file, and writing it to one."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.program import Program
from ipusim.types import is_float
from popart._session.caching import CacheClient
from popart._session.compilation import compile_model, hyperparameter_values, initial_optimizer_state
from popart._session.inspection import check_computes
from popart._session.placement import ipus_per_replica
from popart.builder import InputShapeInfo
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME, SEED_NAME
from poprep.compiler.training.sharding import filled
from poprep.files.digests import digest
from poprep.job.agreement import agree
from poprep.job.together import jointly, write_once
from poprep.onnx.fingerprint import structure_digest, value_digests
from poprep.onnx.model import initial_values, saved_state_names
from poprep.onnx.pytorch_notes import training_marks
from poprep.onnx.registry import CONVERTERS, ONNX
from poprep.onnx.structure import all_nodes
from poprep.onnx.tensors import narrowed, to_array
from poprep.onnx.trainable import untrained
from poprep.session import Distribution, SessionCore
from poprep.session.identity import Identity

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

FileName = str | os.PathLike[str]

_DEVICE_NAMES = {DeviceType.Cpu: "cpu", DeviceType.IpuModel: "ipu-model", DeviceType.Sim: "sim"}
_FILLED_ROLES = ("accumulator", "loss_scale", "seed", "rng_state")
_STATE_ROLES = ("optimizer_state", "accumulator", "loss_scale")


@dataclass(frozen=True)
class Source:
    """What a session is compiled from, besides its options and device."""

    proto: onnx.ModelProto
    flow: DataFlow
    loss: str | None
    optimizer: Optimizer | None
    input_shapes: InputShapeInfo | None
    patterns: Patterns


class Build(NamedTuple):
    """A Program, and its variables' initial values."""

    program: Program
    host: dict[str, np.ndarray]
    seed: np.ndarray | None = None
    """From a file that has one."""


class ModelExecutable(CacheClient):
    """Compiles an ONNX model, or takes its Program from a file, and saves it."""

    def __init__(self, source: Source, options: SessionOptions, device: DeviceInfo, distribution: Distribution) -> None:
        super().__init__(options, device, distribution)
        self._source = source
        self.folded: frozenset[str] = frozenset()
        """The initializers whose values have shaped the Program."""
        self._defaults: Mapping[str, Any] = {}

    @property
    def identity(self) -> Identity:
        return self._identify(self.folded)

    def build(self) -> Build:
        """Take the Program from the cache, or else compile it."""
        for path, executable in self._lookup(self._identify):
            if build := self._restore(executable, self._source.optimizer, initial_values(self._source.proto)):
                self._note_loaded(path)
                self.found = path
                return build
        return self._compile()

    def frozen_weights(self, program: Program) -> list[str]:
        """Return the model's float initializers that the Program holds as constants, and whose values are free."""
        constants = {name: program.constants.get(name) for name in self._initializers if name not in self.folded}
        return [name for name, value in constants.items() if value is not None and is_float(value.dtype)]

    def model_value(self, name: str) -> np.ndarray | None:
        """Return an initializer's value in the type that the device would give it."""
        tensor = self._initializers.get(name)
        return None if tensor is None else narrowed(to_array(tensor), name, saturate=True)

    @cached_property
    def _initializers(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self._source.proto.graph.initializer}

    def refresh(self) -> None:
        """Look in the cache again. The Program stays, as one found there would be the same."""
        self.found = next((path for path, _ in self._lookup(self._identify)), None)

    def load(self, path: FileName, optimizer: Optimizer | None, host: Mapping[str, np.ndarray]) -> Build:
        """Read a file's Program. Initializers that are variables keep their values in `host`."""
        from poprep.session.executable_file import read_executable

        agree(self.distribution, "loadExecutable")
        executable = jointly(self.distribution, "loadExecutable", lambda: read_executable(path))
        theirs = executable.identity
        if not (theirs and executable.program and executable.program.entries):
            raise popart_exception(
                f"'{path}' does not hold both a compiled program and PopART's metadata. Save it with "
                "compileAndExport, or with saveExecutable and savePopartMetadata, while compileEngine is on."
            )
        released = host.keys() - self.folded  # The model no longer holds their first values.
        if differences := theirs.differences(self._identify(theirs.folded.keys() - released)):
            raise popart_exception(
                f"The executable '{path}' was compiled for another session. These differ: {', '.join(differences)}. "
                "Create the session as it was then, or compile it with prepareDevice."
            )
        own: Any = {name: host[name] if name in host else self.model_value(name) for name in self._initializers}
        if not (build := self._restore(executable, optimizer, own)):
            raise popart_exception(
                f"The executable '{path}' lacks initial values that this model does not have either. "
                "Save it with its variables."
            )
        self._note_loaded(Path(path))
        return build

    def contents(self, core: SessionCore, with_variables: bool) -> Executable:
        source = self._source
        iterations = source.flow.batchesPerStep() * self.options._accumulation
        executable = self._describe(core.program, iterations, source.optimizer is not None)
        return replace(executable, defaults=self._defaults, variables=self._variables(core) if with_variables else {})

    def check_can_save(self) -> None:
        if not self.is_hardware:
            raise popart_exception(
                f"Executables for device type {_DEVICE_NAMES[self.device.type]} cannot be saved. Use an IPU, or "
                "createOfflineIPUDevice."
            )

    def save(self, path: FileName, core: SessionCore, with_identity: bool, with_variables: bool) -> None:
        from poprep.session.executable_file import EXECUTABLE_NAME, located, write_executable

        executable = self.contents(core, with_variables)
        if not with_identity:
            executable = replace(executable, identity=None)
        write_once(
            self.distribution, "saveExecutable", lambda: write_executable(located(path, EXECUTABLE_NAME), executable)
        )

    def save_variables(self, path: FileName, core: SessionCore) -> None:
        from poprep.session.executable_file import VARIABLES_NAME, Executable, located, write_executable

        executable = Executable(self.identity.hash, variables=self._variables(core))
        write_once(
            self.distribution, "saveVariables", lambda: write_executable(located(path, VARIABLES_NAME), executable)
        )

    def _variables(self, core: SessionCore) -> dict[str, np.ndarray]:
        with_rng_state = self.options.enableLoadAndOffloadRNGState and ROUNDING_STATE_NAME in core.weights.sent
        return {name: x for name, x in core.host.items() if name != ROUNDING_STATE_NAME or with_rng_state}

    def _compile(self) -> Build:
        self._note_compiling()
        source, ipus = self._source, ipus_per_replica(self.options, self.device)
        program, host, self.folded = compile_model(
            source.proto, source.flow, self.options, source.loss, source.optimizer, source.input_shapes, ipus
        )
        if source.optimizer is None:
            check_computes(program, source.proto, source.flow)
        given = {tensor.name for tensor in source.proto.graph.initializer}
        plain = [name for name, v in program.variables.items() if v.role in _FILLED_ROLES and name not in given]
        self._defaults = {name: host[name].flat[0].item() if host[name].size else 0 for name in plain}
        return Build(program, host)

    def _restore(
        self, executable: Executable, optimizer: Optimizer | None, own: Mapping[str, np.ndarray]
    ) -> Build | None:
        """Join a file's Program with the model's `own` values. Return None if a variable would have no value."""
        assert executable.program and executable.identity
        program, saved_state = executable.program, saved_state_names(self._source.proto.graph)
        roles = {name: variable.role for name, variable in program.variables.items()}
        values: dict[str, Any] = dict(executable.defaults)
        if optimizer:
            weights = {name: own[name] for name, role in roles.items() if role == "weight"}
            values |= initial_optimizer_state(weights, optimizer, self.options)
            values |= hyperparameter_values(program, optimizer, self.options)
        # The cache's copy of the state may stem from another model's weights, and a hit must change no result.
        if not executable.from_cache:
            values |= {name: x for name, x in executable.variables.items() if roles.get(name) in _STATE_ROLES}
        values |= own
        host = {}
        for name, variable in program.variables.items():
            value, shape = values.get(name), variable.host_shape
            if value is None or (name in saved_state and value.size != np.prod(shape)):
                return None
            host[name] = filled(variable, value.reshape(shape) if name in own else value)
        self.folded, self._defaults = frozenset(executable.identity.folded), executable.defaults
        constants = {key: own.get(key, data) for key, data in program.constants.items()}
        return Build(replace(program, constants=constants), host, executable.variables.get(SEED_NAME))

    def _identify(self, folded: Collection[str]) -> Identity:
        return Identity(self._facts, value_digests(self._source.proto, folded))

    @cached_property
    def _facts(self) -> dict[str, str]:
        source, flow = self._source, self._source.flow
        arts = {name: flow.art(name) for name in flow.anchors()}
        anchors = [(name, art, art.tileSet().name, art.exchangeStrategy().name) for name, art in arts.items()]
        shapes = source.input_shapes._types() if source.input_shapes else {}
        nodes = all_nodes(node for part in (source.proto.graph, *source.proto.functions) for node in part.node)
        is_custom = any((node.domain or ONNX, node.op_type) not in CONVERTERS for node in nodes)
        roles = sorted(untrained(source.proto).items())
        inner = enumerate(all_nodes(source.proto.graph.node) if source.optimizer else ())
        marks = [(index, found) for index, node in inner if (found := training_marks(node))]
        return self._common_facts(is_custom) | {
            **({"the exporter's notes": digest(repr(marks))} if marks else {}),
            **({"the untrained initializers": digest(repr(roles))} if roles else {}),
            "the model": structure_digest(source.proto),
            "the data flow": digest(repr([flow.batchesPerStep(), anchors])),
            "the loss": source.loss or "",
            "the optimizer": f"{source.optimizer._hash():016x}" if source.optimizer else "",
            "the input shapes": digest(repr(sorted((name, str(type)) for name, type in shapes.items()))),
            "the patterns": digest(repr(source.patterns)),
        }
