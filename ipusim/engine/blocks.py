"""Running a stage a few replicas at a time, so that memory and cache hold a few replicas, not all."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ipusim.engine.deferred import Deferred
from ipusim.engine.exchange import reduces, start_reduction
from ipusim.engine.folding import Folded, fold_deferred, folding, joined_with_folds, with_folds
from ipusim.engine.footprint import Footprint
from ipusim.engine.prediction import predict
from ipusim.engine.rows import Rows, Sharing
from ipusim.engine.runs import join_runs
from ipusim.engine.segments import Stage, Stager
from ipusim.engine.sequence import Step, Values, run_steps, with_lifetimes
from ipusim.engine.team import Runtime, Team
from ipusim.garbage import collector_paused
from ipusim.pool import check_cancelled, map_shares, thread_count
from ipusim.program import Slot
from ipusim.types import carrier

_BLOCK_BYTES = 1 << 22
"""A block's largest tensor should stay in cache."""


class Block(NamedTuple):
    positions: np.ndarray
    team: Team


@dataclass
class BlockPlan:
    """How one stage runs for one team and one sharing of its inputs."""

    shared: list[Step]
    """Runs first, once. If the team is one block, that is everything."""
    blocked: list[Step]
    waves: list[list[Block]]
    """The blocks of a wave run side by side, and then their deferred gradients are summed."""
    inputs: list[Slot]
    dying: list[Slot]
    outputs: dict[Slot, Sharing]
    """Values of the blocks that are needed whole."""


@collector_paused()
def plan_blocks(stage: Stage, values: Values, team: Team, runtime: Runtime, stager: Stager) -> BlockPlan | None:
    """Return None if the whole team is best run as one block, which has nothing to fold."""
    sharing = {slot: values[slot].sharing for slot in stage.inputs}
    predict((step.instruction for step in stage.stretch), sharing, team, runtime.io.shared)
    shared, blocked = [], []
    made: dict[Slot, None] = {}
    for step in stage.stretch:
        slots = (x for inner in step.instruction.walk() for x in inner.outputs)
        if any(x in made for x in step.inputs) or any(sharing[x].count == team.size for x in slots):
            blocked.append(step)
            made.update(dict.fromkeys(step.outputs))
        else:
            shared.append(step)
    folds = [c for c in stage.collectives if reduces(c.op) and c.inputs[0] in made]
    needed = stage.after_collectives | {c.inputs[0] for c in stage.collectives if c not in folds}
    inputs = list(dict.fromkeys(x for step in blocked for x in step.inputs if x not in made))
    outputs = {x: sharing[x] for x in made if x in needed}
    footprint = Footprint.of([step.instruction for step in blocked], sharing, stager.deferred, inputs, outputs)
    waves = _cut(team, stager.unit_of, footprint)
    if len(teams := [block.team for wave in waves for block in wave]) == 1:
        if runtime.observer or not folds:
            return None
        steps = joined_with_folds(stage.stretch, folds, teams, needed, stager.deferred)
        return BlockPlan(with_lifetimes(steps, needed), [], [], [], [], {})
    if runtime.observer:
        blocked = with_folds(blocked, folds)
    else:
        shared = join_runs(shared, needed | set(inputs))
        blocked = joined_with_folds(blocked, folds, teams, needed, stager.deferred)
    return BlockPlan(
        shared=with_lifetimes(shared, needed | set(inputs)),
        blocked=with_lifetimes(blocked, outputs),
        waves=waves,
        inputs=inputs,
        dying=[x for x in inputs if x not in needed],
        outputs=outputs,
    )


def run_blocks(plan: BlockPlan, values: Values, team: Team, runtime: Runtime) -> Folded:
    """Run the stretch, and return the reductions that were folded on the way."""
    with folding() as (folded, deferred):
        run_steps(plan.shared, values, team, runtime)
    fold_deferred(deferred, folded)
    whole = {slot: _Collector(slot, sharing) for slot, sharing in plan.outputs.items()}

    def run_share(blocks: Sequence[Block]) -> tuple[Folded, list[Any]]:
        with folding() as collected:
            for block in blocks:
                check_cancelled()
                local = {x: values[x].restrict(block.positions) for x in plan.inputs}
                run_steps(plan.blocked, local, block.team, runtime)
                for slot, collector in whole.items():
                    if collector.sharing.count > 1 or block is plan.waves[0][0]:
                        collector.add(block.positions, local[slot])
        return collected

    for wave in plan.waves:
        for reductions, formulas in map_shares(run_share, wave):
            deferred += formulas
            formulas.clear()
            for instruction, reduction in reductions.items():
                folded.setdefault(instruction, start_reduction(instruction)).merge(reduction)
        fold_deferred(deferred, folded)
    for slot in plan.dying:
        del values[slot]
    values.update({slot: collector.result() for slot, collector in whole.items()})
    return folded


class _Collector:
    """Puts one value together from the blocks' parts of it."""

    def __init__(self, slot: Slot, sharing: Sharing) -> None:
        self.sharing = sharing
        self._slot = slot
        self._data: np.ndarray | None = None
        self._parts: list[tuple[np.ndarray, Rows]] = []
        self._lock = threading.Lock()

    def add(self, positions: np.ndarray, value: Rows) -> None:
        if isinstance(value, Deferred) and self.sharing.count > 1:
            self._parts.append((positions, value))
            return
        with self._lock:  # Allocate on first use: if every part is deferred, the dense array is never needed.
            if self._data is None:
                self._data = np.empty((self.sharing.count, *self._slot.shape), carrier(self._slot.dtype))
        part, rows = self.sharing.restrict(positions)
        self._data[rows] = _rows_for(value, part)

    def result(self) -> Rows:
        dense = [] if self._data is None else [(np.arange(self.sharing.replicas), Rows(self._data, self.sharing))]
        return Deferred.joined(dense + self._parts, self.sharing) if self._parts else dense[0][1]


def _rows_for(value: Rows, predicted: Sharing) -> np.ndarray:
    if value.sharing is predicted or value.sharing.count == 1:
        return value.data
    return value.data[value.sharing.row_of[predicted.first]]


def _cut(team: Team, unit_of: np.ndarray, footprint: Footprint) -> list[list[Block]]:
    """Cut the team into waves and blocks of whole units, a power of two of them, so that each is a subtree of a sum."""
    units = Sharing.of(unit_of[team.replicas])
    per_block, per_wave = footprint.cut(units.count, team.size // units.count, _BLOCK_BYTES, thread_count())
    if per_block >= units.count:
        return [[Block(np.arange(team.size), team)]]
    block_of = units.row_of // per_block
    order = np.argsort(block_of, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(block_of[order])) + 1)
    blocks, count = (
        [Block(positions, team.subset(positions, is_block=True)) for positions in parts],
        per_wave // per_block,
    )
    return [blocks[first : first + count] for first in range(0, len(blocks), count)]
