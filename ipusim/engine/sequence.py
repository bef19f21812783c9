"""Straight-line execution: instructions in order, each value dropped at its last use."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.engine import control, host, remote
from ipusim.engine.deferring import deferring
from ipusim.engine.exchange import run_collectives
from ipusim.engine.invoking import Kernel
from ipusim.engine.rows import Rows
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.ops.collective import Collective
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.debugging import Probe
from ipusim.ops.shape import Reshape
from ipusim.ops.transfer import HostLoad, HostStore, RemoteLoad, RemoteStore
from ipusim.program import Branch, Instruction, Literal, Program, Repeat, Slot
from ipusim.types import carrier

Values = dict[Slot, Rows]


class Step(NamedTuple):
    instruction: Instruction
    perform: Performer
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    dying: tuple[Slot, ...] = ()
    """Inputs that nothing reads later. They are dropped first, so that the op can overwrite them."""
    unused: tuple[Slot, ...] = ()
    defers: bool = False
    """A result may be a formula of terms."""


def make_step(instruction: Instruction, program: Program, defers: bool = False) -> Step:
    perform = _performer(instruction, program, defers)
    return Step(instruction, perform, instruction.inputs, instruction.outputs, defers=defers)


def with_lifetimes(steps: Sequence[Step], keep: Collection[Slot]) -> list[Step]:
    """Mark where each value dies, given those that are needed after the last step."""
    read_later: set[Slot] = set()
    marked = []
    for step in reversed(steps):
        unused = tuple(x for x in step.outputs if x not in read_later and x not in keep)
        dying = tuple(x for x in dict.fromkeys(step.inputs) if x not in read_later and x not in keep)
        read_later.update(step.inputs)
        marked.append(Step(step.instruction, step.perform, step.inputs, step.outputs, dying, unused, step.defers))
    return marked[::-1]


def run_steps(steps: Sequence[Step], values: Values, team: Team, runtime: Runtime) -> None:
    observer = runtime.observer
    for instruction, perform, inputs, outputs, dying, unused, _ in steps:
        arguments = [values[slot] for slot in inputs]
        for slot in dying:
            del values[slot]
        if observer is None:
            values.update(zip(outputs, perform(arguments, team, runtime)))
        else:
            values.update(zip(outputs, perform(list(arguments), team, runtime)))
            observer(instruction, team, arguments, [values[slot] for slot in outputs])
        for slot in unused:
            del values[slot]


def _performer(instruction: Instruction, program: Program, defers: bool) -> Performer:
    match op := instruction.op:
        case Literal():
            constant = program.constants[op.key]
            data = np.array(constant[None], carrier(constant.dtype), order="C", copy=None)
            return lambda arguments, team, runtime: [Rows(data, team.same)]
        case Reshape():  # Frequent, and a view that needs none of a kernel's checks.
            return lambda arguments, team, runtime: [arguments[0].reshaped(instruction.outputs[0].shape)]
        case ReplicaIndex():
            return lambda arguments, team, runtime: [Rows(team.replicas.astype(np.uint32), team.distinct)]
        case Collective():
            return lambda arguments, team, runtime: run_collectives([instruction], arguments, team, runtime)
        case HostLoad():
            return host.host_load(op)
        case HostStore():
            return host.host_store(op)
        case RemoteLoad():
            return remote.remote_load(instruction, op.buffer)
        case RemoteStore():
            return remote.remote_store(instruction, op.buffer)
        case Probe():
            return lambda arguments, team, runtime: op.record(*arguments, team) or []
        case Repeat():
            return control.repeat(instruction, op)
        case Branch():
            return control.branch(instruction, op)
    return deferring(instruction, program.numerics) if defers else Kernel(instruction, program.numerics)
