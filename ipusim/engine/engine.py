"""The engine: a Program, its state, and the loop over stages."""

from __future__ import annotations

import numpy as np

from ipusim.engine.blocks import BlockPlan, Folded, plan_blocks, run_blocks
from ipusim.engine.exchange import run_collectives
from ipusim.engine.host import ArrayIO, HostIO
from ipusim.engine.rows import Rows
from ipusim.engine.segments import Stage, Stager
from ipusim.engine.sequence import Values, run_steps
from ipusim.engine.store import Store
from ipusim.engine.team import Observer, Runtime, Team
from ipusim.engine.traps import trap_faults
from ipusim.passes import optimise
from ipusim.pool import kernel_environment, thread_count
from ipusim.program import Program, Region
from ipusim.site import MAIN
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
        self.store = Store(self.program, self.layout.owned)
        self._stagers: dict[bool, Stager] = {}

    def read(self, name: str) -> Rows:
        """Return a variable's value on this rank's replicas. Do not write to it. No run changes it while it is held."""
        return self.store[self.program.variables[name].remote or name]

    def write(self, name: str, value: Rows) -> None:
        """Set a variable, from rows in its own dtype or the carrier. The engine keeps them, and may overwrite them."""
        self.store[self.program.variables[name].remote or name] = value

    def run(self, entry_name: str = MAIN, io: HostIO | None = None) -> None:
        """Run one entry. If it raises, all state keeps its old value, or else later runs are refused (see `Store`)."""
        entry, io = self.program.entries[entry_name], io or ArrayIO({}, {})
        if io.ordered not in self._stagers:
            self._stagers[io.ordered] = Stager(self.program, self.layout, io.ordered, self.observer is not None)
        runtime = Runtime(self.program, self.layout, self.transport, self.store, io, self.observer, self._run_region)
        with kernel_environment(), self.store.running(entry) as arguments:
            results = self._run_region(entry.region, arguments, self.team, runtime)
            while results:  # One at a time, so that a wide value is dropped as soon as it has been packed.
                self.store[entry.writes[len(results) - 1]] = results[-1]
                results.pop()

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
            stage.plans[key] = plan_blocks(stage, values, team, runtime, stager)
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
