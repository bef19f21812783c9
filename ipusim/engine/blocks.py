"""Running a stretch a block of replicas at a time, so that memory and cache hold a few replicas, not all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.engine.exchange import reduces
from ipusim.engine.folding import Folded, folding, joined_with_folds, with_folds
from ipusim.engine.prediction import predict
from ipusim.engine.rows import Rows, Sharing
from ipusim.engine.segments import Stage
from ipusim.engine.sequence import Step, Values, run_steps, with_lifetimes
from ipusim.engine.team import Runtime, Team
from ipusim.formats import carrier
from ipusim.pool import map_shares, thread_count
from ipusim.program import Slot

# A block's largest tensor should stay in cache. Its average one hides Python's cost per op at a quarter of that, and
# beyond that more replicas would only take more memory.
_BLOCK_BYTES = 1 << 22
# Below this many bytes in an average op, threads lose more to the GIL than they gain.
_THREADED_OP_BYTES = 1 << 16


class Block(NamedTuple):
    positions: np.ndarray
    team: Team


@dataclass
class BlockPlan:
    """How one stage runs for one team and one sharing of its inputs."""

    shared: list[Step]
    """Runs first, once."""
    blocked: list[Step]
    blocks: list[Block]
    inputs: list[Slot]
    dying: list[Slot]
    outputs: dict[Slot, Sharing]
    """Values of the blocks that are needed whole."""


def plan_blocks(stage: Stage, values: Values, team: Team, runtime: Runtime, unit_of: np.ndarray) -> BlockPlan | None:
    """Return None if the whole team is best run as one block."""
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
    sizes = [
        x.type.size * carrier(x.dtype).itemsize
        for step in blocked
        for inner in step.instruction.walk()
        for x in (*inner.inputs, *inner.outputs)
        if sharing[x].count > 1
    ]
    blocks = _cut(team, unit_of, sizes)
    if len(blocks) == 1:
        return None

    folds = [c for c in stage.collectives if reduces(c.op) and c.inputs[0] in made]
    needed = stage.after_collectives | {c.inputs[0] for c in stage.collectives if c not in folds}
    inputs = list(dict.fromkeys(x for step in blocked for x in step.inputs if x not in made))
    outputs = {x: sharing[x] for x in made if x in needed}
    teams = [block.team for block in blocks]
    blocked = with_folds(blocked, folds) if runtime.observer else joined_with_folds(blocked, folds, teams, needed)
    return BlockPlan(
        shared=with_lifetimes(shared, needed | set(inputs)),
        blocked=with_lifetimes(blocked, outputs),
        blocks=blocks,
        inputs=inputs,
        dying=[x for x in inputs if x not in needed],
        outputs=outputs,
    )


def run_blocks(plan: BlockPlan, values: Values, team: Team, runtime: Runtime) -> Folded:
    """Run the stretch, and return the reductions that were folded on the way."""
    run_steps(plan.shared, values, team, runtime)
    whole = {x: np.empty((sharing.count, *x.shape), carrier(x.dtype)) for x, sharing in plan.outputs.items()}

    def run_share(blocks: Sequence[Block]) -> Folded:
        with folding() as reductions:
            for block in blocks:
                local = {x: values[x].restrict(block.positions) for x in plan.inputs}
                run_steps(plan.blocked, local, block.team, runtime)
                for slot, sharing in plan.outputs.items():
                    if sharing.count > 1 or block is plan.blocks[0]:
                        part, rows = sharing.restrict(block.positions)
                        whole[slot][rows] = _rows_for(local[slot], part)
        return reductions

    folded, *others = map_shares(run_share, plan.blocks)
    for reductions in others:
        for instruction, reduction in reductions.items():
            folded[instruction].merge(reduction)
    for slot in plan.dying:
        del values[slot]
    values.update({slot: Rows(whole[slot], sharing) for slot, sharing in plan.outputs.items()})
    return folded


def _rows_for(value: Rows, predicted: Sharing) -> np.ndarray:
    if value.sharing is predicted or value.sharing.count == 1:
        return value.data
    return value.data[value.sharing.row_of[predicted.first]]


def _cut(team: Team, unit_of: np.ndarray, sizes: list[int]) -> list[Block]:
    """Cut the team into blocks of whole units, a power of two of them, so that blocks are subtrees of a reduction."""
    units = Sharing.of(unit_of[team.replicas])
    average = sum(sizes) // max(1, len(sizes))
    per_block = _BLOCK_BYTES // (max([1, 4 * average, *sizes]) * (team.size // units.count))
    if average * team.size >= _THREADED_OP_BYTES * thread_count():
        per_block = min(per_block, units.count // thread_count())
    if per_block >= units.count:
        return [Block(np.arange(team.size), team)]
    block_of = units.row_of >> max(1, per_block).bit_length() - 1
    order = np.argsort(block_of, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(block_of[order])) + 1)
    return [Block(positions, team.subset(positions, is_block=True)) for positions in parts]
