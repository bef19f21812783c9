"""Cutting a region into stages at its barriers: the instructions that need all replicas at once.

The cut depends on the Program and the layout alone, never on data, so every rank meets its collectives in one order.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ipusim.engine.exchange import communicates
from ipusim.engine.runs import join_runs
from ipusim.engine.sequence import Step, make_step, with_lifetimes
from ipusim.engine.weight_copies import WeightCopies
from ipusim.garbage import collector_paused
from ipusim.op import Op
from ipusim.ops.collective import Collective
from ipusim.passes.deferral import deferred_slots
from ipusim.program import Instruction, Program, Region, Slot
from poprep_collectives import Grouping, Layout

if TYPE_CHECKING:
    from ipusim.engine.blocks import BlockPlan

_LARGEST_UNIT = 16
_FEWEST_UNITS = 4


@dataclass(eq=False)
class Stage:
    """Steps that replicas run independently (the stretch), then collectives, then other barriers in program order."""

    stretch: list[Step] = field(default_factory=list)
    collectives: list[Instruction] = field(default_factory=list)
    barriers: list[Step] = field(default_factory=list)
    inputs: tuple[Slot, ...] = ()
    """What the stretch reads from earlier stages."""
    after_collectives: frozenset[Slot] = frozenset()
    """The values of this stage that are read after its collectives."""
    plans: dict[Any, BlockPlan | None] = field(default_factory=dict)
    observed: bool = False

    @cached_property
    def joined(self) -> list[Step]:
        """The stretch as it runs without a plan."""
        needed = self.after_collectives | {instruction.inputs[0] for instruction in self.collectives}
        with collector_paused():
            return with_lifetimes(self.stretch if self.observed else join_runs(self.stretch, needed), needed)


class Stager:
    """Decides what is a barrier, for one Program on one layout with one kind of host IO."""

    def __init__(self, program: Program, layout: Layout, ordered_io: bool, observed: bool = False) -> None:
        self.program = program
        self.replicas = layout.per_rank
        self.ordered_io = ordered_io
        self.observed = observed
        self.small_groupings, self.unit_of = _block_units(program, layout)
        """`unit_of` labels the replicas that must stay in one block, because a small group joins them."""
        self.deferred = set() if observed else deferred_slots(entry.region for entry in program.entries.values())
        self._stages: dict[Region, list[Stage]] = {}

    def stages(self, region: Region) -> list[Stage]:
        if region not in self._stages:
            self._stages[region] = self._cut(region)
        return self._stages[region]

    def _needs_everyone(self, op: Op) -> bool:
        if isinstance(op, Collective):
            return communicates(op) and op.grouping not in self.small_groupings
        return self.ordered_io if op.effect == "host" else op.effect not in (None, "probe")

    @collector_paused()
    def _cut(self, region: Region) -> list[Stage]:
        """Put every instruction in the earliest stage that its inputs allow, so all ready reductions fold together.

        Only large copies of weights wait for their readers.
        """
        stages = [Stage(observed=self.observed)]
        ready = dict.fromkeys(region.parameters, 0)
        parameters = set(region.parameters)
        last_use_of: dict[str | None, int] = {}

        def blocking(instruction: Instruction) -> list[Op]:
            if not (instruction.op.effect or instruction.op.regions):
                return []
            return [inner.op for inner in instruction.walk() if self._needs_everyone(inner.op)]

        def defers(instruction: Instruction) -> bool:
            return not self.deferred.isdisjoint(instruction.outputs)

        def is_barrier(instruction: Instruction) -> bool:
            # In a block, a partial write would first have to copy its part of the whole target.
            op = instruction.op
            patches_state = op.writes_part and instruction.inputs[op.overwrites or 0] in parameters
            return bool(blocking(instruction)) or (patches_state and not defers(instruction))

        def place(instruction: Instruction, level: int) -> None:
            stages.extend(Stage(observed=self.observed) for _ in range(level + 1 - len(stages)))
            if not is_barrier(instruction):
                stages[level].stretch.append(make_step(instruction, self.program, defers(instruction)))
            elif isinstance(instruction.op, Collective):
                stages[level].collectives.append(instruction)
            else:
                stages[level].barriers.append(make_step(instruction, self.program, defers(instruction)))

        copies = WeightCopies(region, self.replicas, self.deferred, is_barrier, place)
        for instruction in region.instructions:
            effects = {op.effect for op in blocking(instruction) if not isinstance(op, Collective)}
            level = max([0, *(ready[x] for x in instruction.inputs), *(last_use_of.get(e, 0) for e in effects)])
            if not copies.holds_back(instruction):
                level = copies.stage_for(instruction, level)
                place(copies.supply(instruction, level), level)
            last_use_of.update(dict.fromkeys(effects, level))
            ready.update(dict.fromkeys(instruction.outputs, level + is_barrier(instruction)))
        _mark_lifetimes(stages, region.results)
        return stages


def _mark_lifetimes(stages: list[Stage], results: Collection[Slot]) -> None:
    live = set(results)
    for stage in reversed(stages):
        stage.barriers = with_lifetimes(stage.barriers, live)
        live.update(x for step in stage.barriers for x in step.inputs)
        touched = [*(step.instruction for step in stage.stretch), *stage.collectives]
        stage.after_collectives = frozenset(x for i in touched for x in (*i.inputs, *i.outputs) if x in live)
        live.update(instruction.inputs[0] for instruction in stage.collectives)
        made = {x for step in stage.stretch for x in step.outputs}
        stage.inputs = tuple(dict.fromkeys(x for step in stage.stretch for x in step.inputs if x not in made))
        live.update(stage.inputs)


def _block_units(program: Program, layout: Layout) -> tuple[set[Grouping], np.ndarray]:
    """Choose the groupings, such as tensor-parallel ones, whose collectives run inside a block, smallest first."""
    ops = (instruction.op for entry in program.entries.values() for instruction in entry.region.walk())
    groupings = {op.grouping for op in ops if isinstance(op, Collective) and layout.keeps_local(op.grouping)}
    chosen: set[Grouping] = set()
    unit_of = np.arange(layout.replicas)
    for grouping in sorted(groupings, key=lambda g: (g.size, g.assignment)):
        merged = _merge_units(unit_of, [*chosen, grouping])
        if np.bincount(merged).max() <= max(1, min(_LARGEST_UNIT, layout.per_rank // _FEWEST_UNITS)):
            chosen.add(grouping)
            unit_of = merged
    return chosen, unit_of


def _merge_units(unit_of: np.ndarray, groupings: list[Grouping]) -> np.ndarray:
    """Label each replica with the lowest one that a chain of groups joins it to."""
    while True:
        before = unit_of
        for grouping in groupings:
            unit_of = unit_of[grouping.members].min(axis=1)[grouping.group_of]
        if np.array_equal(before, unit_of):
            return unit_of
