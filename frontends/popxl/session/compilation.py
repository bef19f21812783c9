"""From a PopXL Ir to the Program that runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator

import numpy as np

from ipusim import graph as core
from ipusim.garbage import collector_paused
from ipusim.ops.collective import Collective
from ipusim.ops.control import Call
from ipusim.ops.float8 import set_scale_checks
from ipusim.ops.random import SEED
from ipusim.program import Program
from ipusim.state import Variable
from popart import DeviceInfo
from popart._session.numerics import numerics_for, resolve_numerics
from popart._session.option_checks import check_engine_options
from poprep.compiler.training.seeds import ROUNDING_STATE_NAME
from poprep_collectives import Grouping
from popxl.errors import OpError
from popxl.ir import Ir


@collector_paused()
def compile_ir(ir: Ir, device: DeviceInfo, lower: Callable[[core.Ir], Program]) -> Program:
    """Lower the Ir as it is now. It is left as it was, so it can be extended for another session."""
    graphs, options = ir._core, copy.copy(ir._options)
    graphs.replicas = ir.replication_factor
    check_engine_options(options)
    if ir._refusal:
        raise OpError(ir._refusal)
    _check_remote_variables(ir)
    _check_graphs(graphs)
    set_scale_checks(graphs, options.throwIfLog2ScaleTensorNotInRange)
    resolve_numerics(options)
    graphs.numerics = numerics_for(options, ROUNDING_STATE_NAME if options.enableStochasticRounding else None)
    if not options.enableStochasticRounding:
        return lower(graphs)
    state = Variable(ROUNDING_STATE_NAME, SEED, Grouping.strided(graphs.replicas), role="rng_state")
    tensor = graphs.main.add_variable(state, np.zeros(SEED.shape, SEED.dtype))
    try:
        return lower(graphs)
    finally:
        graphs.main.remove_tensor(tensor)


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
