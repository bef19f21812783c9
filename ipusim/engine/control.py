"""Loops and branches. A condition that differs between replicas splits the team."""

from __future__ import annotations

import numpy as np

from ipusim.engine.exchange import communicates, gather
from ipusim.engine.rows import Rows
from ipusim.engine.team import Performer, Runtime, Team
from ipusim.errors import popart_runtime_error
from ipusim.ops.collective import Collective
from ipusim.pool import check_cancelled
from ipusim.program import Branch, Instruction, Region, Repeat
from ipusim.wording import first_few


def repeat(instruction: Instruction, op: Repeat) -> Performer:
    carried_count = len(op.body.results)
    agreement = _Agreement(instruction, "run different numbers of iterations of")

    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        carried, fixed = arguments[:carried_count], arguments[carried_count:]
        arguments.clear()
        for _ in range(op.count):
            check_cancelled()
            going = agreement.decide(carried[0], team, runtime) if op.conditional else None
            if going is None or going.all():
                carried += fixed
                carried = runtime.run_region(op.body, carried, team, runtime)
            elif going.any():
                positions = np.flatnonzero(going)
                results = _run_on(positions, op.body, carried + fixed, team, runtime)
                carried = [
                    Rows.merged([(np.arange(team.size), old), (positions, new)], team.size)
                    for old, new in zip(carried, results)
                ]
            else:
                break
        return carried

    return perform


def branch(instruction: Instruction, op: Branch) -> Performer:
    agreement = _Agreement(instruction, "take different sides of")

    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        taken = agreement.decide(arguments.pop(0), team, runtime)
        if taken.all() or not taken.any():
            return runtime.run_region(op.then if taken[0] else op.otherwise, arguments, team, runtime)
        yes, no = np.flatnonzero(taken), np.flatnonzero(~taken)
        pairs = zip(
            _run_on(yes, op.then, arguments, team, runtime), _run_on(no, op.otherwise, arguments, team, runtime)
        )
        return [Rows.merged([(yes, a), (no, b)], team.size) for a, b in pairs]

    return perform


def _run_on(positions: np.ndarray, region: Region, arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
    return runtime.run_region(region, [x.restrict(positions) for x in arguments], team.subset(positions), runtime)


class _Agreement:
    """On hardware, a collective that only part of its group reaches hangs. Here it is an error, on any layout."""

    def __init__(self, instruction: Instruction, verb: str) -> None:
        self.instruction = instruction
        self.verb = verb
        self.collectives = {
            inner.op.grouping: inner
            for inner in instruction.walk()
            if isinstance(inner.op, Collective) and communicates(inner.op)
        }

    def decide(self, condition: Rows, team: Team, runtime: Runtime) -> np.ndarray:
        """Return each replica's condition, once every group that meets in a collective inside agrees on it."""
        for grouping, collective in self.collectives.items():
            groups, votes = gather(condition, grouping, team, runtime, "a condition around a collective")
            for group, vote in zip(groups, votes.reshape(len(groups), -1)):
                if vote.any() != vote.all():
                    true, false = (first_few(grouping.members[group][x].tolist(), 16, str) for x in (vote, ~vote))
                    raise popart_runtime_error(
                        f"Replicas {self.verb} {self.instruction}, which holds the collective {collective}: the "
                        f"condition is true on replicas {true} and false on replicas {false}. Every member of a group "
                        "must reach the collective. Move it outside, or all-reduce the condition first."
                    )
        return condition.per_replica().reshape(-1)
