"""What a front end hands to a compilation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ipusim.graph import Ir
from ipusim.ops.float8 import set_scale_checks
from ipusim.program import Program
from ipusim.state import Variable
from poprep.compiler.custom import CustomOp
from poprep.compiler.training.model import Model
from poprep.compiler.training.settings import StepSettings
from poprep.compiler.training.sharding import filled
from poprep.compiler.training.step import build_program
from poprep.files.digests import digest
from poprep.session.settings import Settings


class Built(NamedTuple):
    """A Program, and its variables' initial values."""

    program: Program
    host: dict[str, np.ndarray]
    folded: frozenset[str] = frozenset()
    """The model's tensors whose values have shaped the Program."""
    resumed: Collection[str] = ()
    """Variables of the training state whose values came with the model, and so must not reach another."""


class Source(ABC):
    """A model, in whatever form its front end holds it."""

    step: StepSettings
    """A source that spells out its own updates gives only the number of batches."""
    is_storable = True
    """False if the Program calls Python functions, which no file can hold."""
    facts: Mapping[str, str]
    """With those of the settings, they decide the Program. They are read only for files."""
    has_custom_ops: bool

    @abstractmethod
    def compile(self, settings: Settings) -> Built: ...

    @abstractmethod
    def values(self, program: Program) -> Mapping[str, np.ndarray]:
        """Return the model's own values of a stored Program's variables and constants."""

    def value_digests(self, folded: Collection[str]) -> dict[str, str]:
        """Return a digest of each of these tensors, which `compile` has reported as folded."""
        return {}

    def host_value(self, variable: Variable, value: np.ndarray) -> np.ndarray | None:
        """Return the host's array for one of `values`, or None if that does not suit the variable."""
        return filled(variable, value.reshape(variable.host_shape))


def compile_step(model: Model, step: StepSettings, settings: Settings) -> Built:
    """Compile a forward Graph, with its backward pass and update if `step` has an optimizer."""
    state = model.seeds.add_rounding_state() if settings.stochastic_rounding else None
    model.ir.numerics = replace(settings.numerics, rounding_state=state)
    set_scale_checks(model.ir, settings.checks_float8_scales)
    program = build_program(model, step)
    execution = replace(program.execution, batch_serialisation=step.batch_slices, io_tiles=step.io_tiles)
    host = {x.id: x.data for x in model.ir.variables() if x.data is not None}
    return Built(replace(program, execution=execution), host, model.folded)


def uses_custom_ops(ir: Ir) -> bool:
    return any(isinstance(node.op, CustomOp) for graph in ir.graphs.values() for node in graph.nodes)


def ir_digest(ir: Ir) -> str:
    """Digest all that a compiler reads of an Ir, except values and source lines. It is equal in every process."""
    return digest(*_lines(ir))


def _lines(ir: Ir) -> Iterator[str]:
    yield repr([ir.replicas, ir.numerics, ir.streams, ir.buffers])
    for graph in ir.graphs.values():
        inputs = [(x.id, x in graph.by_ref) for x in graph.inputs]
        yield repr([graph.name, inputs, [x.id for x in graph.outputs]])
        for x in graph.tensors.values():
            groups = x.variable and x.variable.grouping.group_of.tolist()
            yield repr([x.id, x.shape, x.dtype.type.__name__, x.type.meta_shape, x.is_constant, x.variable, groups])
        numbers = {node: number for number, node in enumerate(sorted(graph.nodes, key=lambda node: node.serial))}
        for node in numbers:
            site = [value for key, value in vars(node.site).items() if key not in ("source", "calls")]
            notes = node.notes, node.origin and node.origin.kind
            after = sorted(numbers[other] for other in node.after if other in numbers)
            edges = [x.id for x in node.inputs], [x.id for x in node.outputs], after
            yield repr([node.op.name, node.op, edges, node.writes, node.is_view, sorted(node.modified), site, notes])
