"""The engine: a Program, its state, and the loop over stages."""

from __future__ import annotations

import weakref

import numpy as np

from ipusim.engine.blocks import BlockPlan, Folded, plan_blocks, run_blocks
from ipusim.engine.exchange import run_collectives
from ipusim.engine.host import ArrayIO, HostIO
from ipusim.engine.remote import RemoteMemory
from ipusim.engine.rows import Rows
from ipusim.engine.segments import Stage, Stager
from ipusim.engine.sequence import Values, run_steps
from ipusim.engine.team import Observer, Runtime, Team
from ipusim.engine.traps import trap_faults
from ipusim.errors import popart_runtime_error
from ipusim.formats import carrier
from ipusim.passes import optimise
from ipusim.pool import kernel_environment, thread_count
from ipusim.program import Entry, Program, Region
from ipusim.site import MAIN
from ipusim.types import TensorType
from poprep_collectives import Layout
from poprep_collectives.reduction import Reduction
from poprep_collectives.transport import SoloTransport, Transport

_PLANS_PER_STAGE = 32


class Engine:
    """Simulates the replicas that `layout` gives this rank. State that was never written is zeros."""

    def __init__(
        self,
        program: Program,
        layout: Layout | None = None,
        transport: Transport | None = None,
        observer: Observer | None = None,
    ) -> None:
        """An `observer` sees every op on its own, so ops are then neither fused nor joined."""
        self.observer = observer or (trap_faults if program.numerics.trap else None)
        self.program = optimise(program, fuse=self.observer is None)
        self.layout = layout or Layout(program.replicas)
        self.transport = transport or SoloTransport()
        self.team = Team(np.array(self.layout.owned, np.intp), self.layout.owned.start)
        self.remote = RemoteMemory(program.buffers, self.team.size)
        self._state: dict[str, Rows] = {}
        self._lost: set[str] = set()
        self._stagers: dict[bool, Stager] = {}
        self._updated_in_part = {name: _updated_in_part(entry) for name, entry in self.program.entries.items()}

    def read(self, name: str) -> Rows:
        """Return a variable's value on this rank's replicas. Do not write to it."""
        variable = self.program.variables[name]
        return self.remote[variable.remote] if variable.remote else self._current(name, variable.type)

    def write(self, name: str, value: Rows) -> None:
        """Set a variable. The engine keeps `value`, so it must not alias the caller's data."""
        if remote := self.program.variables[name].remote:
            self.remote[remote] = value
        else:
            self._state[name] = value
            self._lost.discard(name)

    def run(self, entry_name: str = MAIN, io: HostIO | None = None) -> None:
        """Run one entry. If it raises, variables keep their old values, except those that it updates in slices."""
        entry, io = self.program.entries[entry_name], io or ArrayIO({}, {})
        if io.ordered not in self._stagers:
            self._stagers[io.ordered] = Stager(self.program, self.layout, io.ordered, self.observer is not None)
        runtime = Runtime(self.program, self.layout, self.transport, self.remote, io, self.observer, self._run_region)
        arguments = [self._current(name, slot.type) for name, slot in zip(entry.reads, entry.region.parameters)]
        # The engine lets go of these, or its own reference would force a copy of the whole tensor.
        lent = {
            name: (weakref.ref(self._state[name].data), self._state.pop(name).sharing)
            for name in self._updated_in_part[entry_name] & self._state.keys()
        }
        try:
            with kernel_environment():
                results = self._run_region(entry.region, arguments, self.team, runtime)
        except BaseException:
            for name, (reference, sharing) in lent.items():
                if (data := reference()) is None:
                    self._lost.add(name)
                else:
                    self._state[name] = Rows(data, sharing)
            raise
        self._state.update(zip(entry.writes, results))

    def _current(self, name: str, type: TensorType) -> Rows:
        if name in self._lost:
            raise popart_runtime_error(
                f"A run failed while it was updating '{name}' in place. Write the weights from the host again."
            )
        if name in self._state:
            return self._state[name]
        return Rows(np.zeros((1, *type.shape), carrier(type.dtype)), self.team.same)

    def _run_region(self, region: Region, arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        stager = self._stagers[runtime.io.ordered]
        values: Values = dict(zip(region.parameters, arguments))
        arguments.clear()
        for stage in stager.stages(region):
            folded: Folded = {}
            if plan := self._plan(stage, values, team, runtime, stager):
                folded = run_blocks(plan, values, team, runtime)
            else:
                run_steps(stage.joined, values, team, runtime)
            if stage.collectives:
                self._run_collectives(stage, folded, values, team, runtime)
            run_steps(stage.barriers, values, team, runtime)
        return [values[slot] for slot in region.results]

    @staticmethod
    def _plan(stage: Stage, values: Values, team: Team, runtime: Runtime, stager: Stager) -> BlockPlan | None:
        if team.is_block or team.size == 1 or not stage.stretch:
            return None
        sharing = [values[slot].sharing for slot in stage.inputs]
        key = (team.key, thread_count(), *sharing, runtime.io.shared)
        if key not in stage.plans:
            if len(stage.plans) >= _PLANS_PER_STAGE:  # Data-dependent branches can make new teams without end.
                stage.plans.clear()
            stage.plans[key] = plan_blocks(stage, values, team, runtime, stager.unit_of)
        return stage.plans[key]

    @staticmethod
    def _run_collectives(stage: Stage, folded: Folded, values: Values, team: Team, runtime: Runtime) -> None:
        operands: list[Rows | Reduction] = [folded.get(c) or values[c.inputs[0]] for c in stage.collectives]
        for instruction, result in zip(stage.collectives, run_collectives(stage.collectives, operands, team, runtime)):
            if runtime.observer:
                runtime.observer(instruction, team, [], [result])
            if instruction.outputs[0] in stage.after_collectives:
                values[instruction.outputs[0]] = result
            if instruction.inputs[0] not in stage.after_collectives:
                values.pop(instruction.inputs[0], None)


def _updated_in_part(entry: Entry) -> set[str]:
    """The state that the entry replaces, and that an op writes only a slice of."""
    targets = {i.inputs[i.op.overwrites or 0].name for i in entry.region.walk() if i.op.writes_part}
    return targets & set(entry.writes)
