"""An ONNX model, as the source of a compilation."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from ipusim.errors import popart_exception
from ipusim.program import Program
from ipusim.site import MAIN
from ipusim.state import Variable
from ipusim.types import is_float
from popart.dataflow import DataFlow
from popart.optimizers import Optimizer
from popart.patterns import Patterns
from poprep.compiler.training.settings import StepSettings
from poprep.files.digests import digest
from poprep.onnx.fingerprint import structure_digest, value_digests
from poprep.onnx.importer import ImportSettings
from poprep.onnx.model import import_model, initial_values, saved_state_names
from poprep.onnx.pytorch_notes import training_marks
from poprep.onnx.registry import CONVERTERS, ONNX
from poprep.onnx.structure import all_nodes, model_nodes
from poprep.onnx.tensors import narrowed, to_array
from poprep.onnx.trainable import untrained
from poprep.session.settings import Settings
from poprep.session.sources import Built, Source, compile_step


@dataclass
class OnnxSource(Source):
    """The model, with the session's arguments that decide what becomes of it."""

    proto: onnx.ModelProto
    importing: ImportSettings
    step: StepSettings
    flow: DataFlow
    optimizer: Optimizer | None
    patterns: Patterns

    def compile(self, settings: Settings) -> Built:
        built = compile_step(import_model(self.proto, self.importing), self.step, settings)
        if self.optimizer is None:
            self._check_computes(built.program)
        return built._replace(resumed=self.initializers)

    def values(self, program: Program) -> Mapping[str, np.ndarray]:
        return initial_values(self.proto)

    def value_digests(self, folded: Collection[str]) -> dict[str, str]:
        return value_digests(self.proto, folded)

    def host_value(self, variable: Variable, value: np.ndarray) -> np.ndarray | None:
        is_unfit = variable.name in self._saved_state and value.size != math.prod(variable.host_shape)
        return None if is_unfit else super().host_value(variable, value)

    def frozen_weights(self, program: Program, folded: Collection[str]) -> list[str]:
        """Return the model's float initializers that the Program holds as constants, and whose values are free."""
        constants = {name: program.constants.get(name) for name in self.initializers if name not in folded}
        return [name for name, value in constants.items() if value is not None and is_float(value.dtype)]

    def model_value(self, name: str) -> np.ndarray | None:
        """Return an initializer's value in the type that the device would give it."""
        tensor = self.initializers.get(name)
        return None if tensor is None else narrowed(to_array(tensor), name, saturate=True)

    @cached_property
    def initializers(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self.proto.graph.initializer}

    @cached_property
    def _saved_state(self) -> Collection[str]:
        return saved_state_names(self.proto.graph)

    @cached_property
    def has_custom_ops(self) -> bool:  # type: ignore[override]
        return any((node.domain or ONNX, node.op_type) not in CONVERTERS for node in model_nodes(self.proto))

    @cached_property
    def facts(self) -> Mapping[str, str]:  # type: ignore[override]
        arts = {name: self.flow.art(name) for name in self.flow.anchors()}
        anchors = [(name, art, art.tileSet().name, art.exchangeStrategy().name) for name, art in arts.items()]
        shapes = sorted((name, str(type)) for name, type in self.importing.input_types.items())
        roles = sorted(untrained(self.proto).items())
        inner = enumerate(all_nodes(self.proto.graph.node) if self.optimizer else ())
        marks = [(index, found) for index, node in inner if (found := training_marks(node))]
        return {
            **({"the exporter's notes": digest(repr(marks))} if marks else {}),
            **({"the untrained initializers": digest(repr(roles))} if roles else {}),
            "the model": structure_digest(self.proto),
            "the data flow": digest(repr([self.flow.batchesPerStep(), anchors])),
            "the loss": self.step.loss or "",
            "the optimizer": f"{self.optimizer._hash():016x}" if self.optimizer else "",
            "the input shapes": digest(repr(shapes)),
            "the patterns": digest(repr(self.patterns)),
        }

    def _check_computes(self, program: Program) -> None:
        """Refuse an inference session that only hands back the model's inputs."""
        anchors_a_result = any(name in self.step.anchors for node in self.proto.graph.node for name in node.output)
        effects = {instruction.op.effect for instruction in program.entries[MAIN].region.walk()}
        if not anchors_a_result and effects <= {None, "host"}:
            if not self.step.anchors:
                raise popart_exception("User must specify an anchor tensor when doing inference.")
            raise popart_exception("All operations in the main graph were pruned, nothing to compute")
