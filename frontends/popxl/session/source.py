"""A PopXL Ir, as the source of a compilation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from ipusim import graph as core
from ipusim.lowering import lower
from ipusim.ops.collective import Collective
from ipusim.ops.control import Call
from ipusim.ops.float8 import set_scale_checks
from ipusim.ops.random import SEED
from ipusim.program import Program
from ipusim.state import Variable
from popart.translation import check_engine_options
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME
from poprep.compiler.training.settings import StepSettings
from poprep.session.seeds import seed_words
from poprep.session.settings import Settings
from poprep.session.sources import Built, Source, ir_digest, uses_custom_ops
from poprep_collectives import Grouping
from popxl.errors import OpError
from popxl.ir import Ir


class IrSource(Source):
    """The Ir as it is now. It is left as it was, so it can be extended for another session."""

    def __init__(self, ir: Ir, settings: Settings) -> None:
        self._ir, self._settings, graphs = ir, settings, ir._core
        self.step = StepSettings(batches=ir.num_host_transfers)
        graphs.replicas = ir.replication_factor
        check_engine_options(ir._options)
        if ir._refusal:
            raise OpError(ir._refusal)
        _check_remote_variables(ir)
        _check_graphs(graphs)
        set_scale_checks(graphs, settings.checks_float8_scales)
        state = ROUNDING_STATE_NAME if settings.stochastic_rounding else None
        graphs.numerics = replace(settings.numerics, rounding_state=state)
        # The Ir may grow later, so these cannot wait until somebody asks for them.
        self.facts = {"the Ir": ir_digest(graphs), "num_host_transfers": str(ir.num_host_transfers)}
        self.has_custom_ops = uses_custom_ops(graphs)

    def compile(self, settings: Settings) -> Built:
        graphs = self._ir._core
        with ExitStack() as stack:
            if settings.stochastic_rounding:
                state = Variable(ROUNDING_STATE_NAME, SEED, Grouping.strided(graphs.replicas), role="rng_state")
                stack.callback(graphs.main.remove_tensor, graphs.main.add_variable(state, seed_words(0)))
            program = lower(graphs)
        values = self.values(program)
        return Built(program, {name: self.host_value(x, values[name]) for name, x in program.variables.items()})

    def values(self, program: Program) -> dict[str, np.ndarray]:
        """The constants' values are no part of `facts`, so a cached Program takes them from here too."""
        constants = {x.id: x.data for x in self._ir._core.tensors.values() if x.is_constant and x.data is not None}
        return constants | {name: self._array(variable) for name, variable in program.variables.items()}

    def host_value(self, variable: Variable, value: np.ndarray) -> np.ndarray:
        """Return a view of the Ir's array. A view of a memmap is a memmap too, so it can be flushed."""
        return value.view(variable.type.dtype).reshape(variable.host_shape)

    def _array(self, variable: Variable) -> np.ndarray:
        if variable.role == "rng_state":
            return seed_words(self._settings.seed or 0)
        array = self._ir._host_arrays.get(variable.name)
        return np.zeros(variable.host_shape, variable.type.dtype) if array is None else array


def nodes_of(ir: core.Ir) -> Iterator[core.Node]:
    return (node for graph in ir.graphs.values() for node in graph.nodes)


def _check_remote_variables(ir: Ir) -> None:
    for variable in (tensor.variable for tensor in ir._core.variables()):
        if variable and variable.remote:
            buffer, offset = ir._core.buffers[variable.remote[0]], variable.remote[1]
            fits = (variable.type.shape, variable.type.dtype) == (buffer.type.shape, buffer.type.dtype)
            if not (fits and 0 <= offset < buffer.entries):
                raise ValueError(
                    f"The variable '{variable.name}', made at {ir._remote_slots[variable.remote]}, needs "
                    f"{variable.type} at entry {offset} of remote buffer {buffer.id}, which has {buffer.entries} "
                    f"entries of {buffer.type}. Change the buffer to fit."
                )


def _check_graphs(ir: core.Ir) -> None:
    """Refuse an empty Ir, and calls and groupings that no longer fit because the Ir changed after they were made."""
    if not any(nodes_of(ir)):
        raise RuntimeError("The Ir has no ops, so there is nothing to run. Add some inside `with ir.main_graph:`.")
    groupings = [(f"'{x.id}'", x.variable.grouping) for x in ir.variables() if x.variable]
    for node in nodes_of(ir):
        if isinstance(node.op, Collective):
            groupings.append((str(node), node.op.grouping))
        if isinstance(node.op, Call) and len(node.inputs) != len(node.op.callee.inputs):
            raise ValueError(
                f"{node} passes {len(node.inputs)} inputs, but '{node.op.callee.name}' now has "
                f"{len(node.op.callee.inputs)}. Add a graph's inputs before calling it."
            )
    for what, grouping in groupings:
        if grouping.replicas != ir.replicas:
            raise ValueError(
                f"{what} was made for {grouping.replicas} replicas, but the Ir now has {ir.replicas}. "
                "Set `replication_factor` before building the graphs."
            )
