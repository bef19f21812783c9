"""Joining consecutive compiled ops into one step, so that Python is entered once for all of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.engine.rows import Rows
from ipusim.engine.sequence import Step, run_steps, with_lifetimes
from ipusim.engine.team import Runtime, Team
from ipusim.kernels import FEWEST_ELEMENTS, THREADED_ELEMENTS
from ipusim.ops.creation import Full
from ipusim.ops.elementwise import Elementwise
from ipusim.ops.random import DeriveSeed, MaskKeys, RoundingKeys
from ipusim.ops.shape import Reshape
from ipusim.passes.chains import Chain
from ipusim.pool import thread_count
from ipusim.program import Literal, Slot
from ipusim.types import FLOAT32, Shape, carrier

# A run holds its inputs and results until it ends, and these limits bound that memory. They are in steps and floats.
# Beside an op that is larger, Python's time is small anyway.
_LONGEST_RUN = 128
_LARGEST_RESULT = 1 << 19
_MOST_KEPT = 1 << 24
_LARGE_SHARE = 1 / 32
_RUNS_FOR_RECORDING = 4  # Recording small steps takes as long as running them this often.
_STEPS_FOR_COMPILING = 1 << 15  # Python runs this many small steps in the time that compiling their kernels takes.
_THREADS_OF_A_BLOCK = 4  # Split at most 4 ways: other threads are usually busy with their own blocks.


def join_runs(steps: Sequence[Step], keep: Collection[Slot]) -> list[Step]:
    """Return equivalent steps, given the values that are needed after them. Their lifetimes are not marked yet."""
    needed = set(keep)
    joined: list[Step] = []
    patience = _patience(steps)
    for part in reversed(list(_parts(steps))):
        kernels = sum(step.instruction.time_steps for step in part if not isinstance(step.instruction.op, Reshape))
        joined += [_Run(part, needed, patience).step] if kernels > 1 and is_compiled(part[0]) else reversed(part)
        needed.update(x for step in part for x in step.inputs)
    return joined[::-1]


def is_compiled(step: Step) -> bool:
    results = (carrier(x.dtype) == FLOAT32 and 0 < x.type.size <= _LARGEST_RESULT for x in step.outputs)
    return not step.defers and all(results) and step.instruction.op.is_compiled(*(x.type for x in step.inputs))


def _patience(steps: Sequence[Step]) -> int:
    """How often a run goes op by op before it is recorded. Nearly all small steps suggest a test, which ends soon."""
    large = sum(_work(step) >= FEWEST_ELEMENTS for step in steps if is_compiled(step))
    return 1 if large >= _LARGE_SHARE * len(steps) else _RUNS_FOR_RECORDING + _STEPS_FOR_COMPILING // len(steps)


def _parts(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Yield runs of compiled steps, and other steps alone. Work on scalars and seeds moves ahead of its run."""
    run: list[Step] = []
    made: set[Slot] = set()
    for step in steps:
        if compiled := is_compiled(step):
            run.append(step)
            made.update(step.outputs)
        if run and (len(run) == _LONGEST_RUN or not (compiled or _can_overtake(step, made))):
            yield run
            run, made = [], set()
        if not compiled:
            yield [step]
    yield run


def _can_overtake(step: Step, made: set[Slot]) -> bool:
    op = step.instruction.op
    is_scalar = isinstance(op, Elementwise | Chain | Literal | Full) and all(x.type.size == 1 for x in step.outputs)
    is_small = is_scalar or isinstance(op, DeriveSeed | MaskKeys | RoundingKeys)
    return is_small and not op.effect and made.isdisjoint(step.inputs)


def _work(step: Step) -> int:
    inputs, outputs = ([x.type for x in slots] for slots in (step.inputs, step.outputs))
    return max(step.instruction.op.flops(inputs, outputs), *(x.size for x in outputs))


class _Run:
    def __init__(self, steps: list[Step], needed: Collection[Slot], patience: int) -> None:
        self._patience = patience
        made = dict.fromkeys(x for step in steps for x in step.outputs)
        inputs = tuple(dict.fromkeys(x for step in steps for x in step.inputs if x not in made))
        self.step = Step(steps[0].instruction, self.perform, inputs, tuple(x for x in made if x in needed))
        self._steps = with_lifetimes(steps, set(self.step.outputs))
        self._work = sum(_work(step) for step in steps if not isinstance(step.instruction.op, Reshape))
        self._kept = sum(x.type.size for x in self.step.outputs)
        self._routines: dict[tuple[int, Shape, int], Any] = {}

    def perform(self, arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        if self._patience > 0:
            self._patience -= 1
            return self._one_by_one(arguments, team, runtime)
        rows = tuple([x.sharing.count for x in arguments])
        # A routine takes row i of every argument for replica i, and overwrites none of them.
        if not {1, team.size}.issuperset(rows) or self._kept * max(rows) > _MOST_KEPT:
            return self._one_by_one(arguments, team, runtime)
        threads = thread_count() if self._work * max(rows) >= THREADED_ELEMENTS else 1
        threads = min(threads, _THREADS_OF_A_BLOCK) if team.is_block else threads
        if (key := (team.size, rows, threads)) not in self._routines:
            self._routines[key] = self._record(rows, threads, team, runtime)
        if not self._routines[key].has_declared_constants:
            return self._one_by_one(arguments, team, runtime)
        results = self._routines[key]([x.data for x in arguments])
        return [Rows(data, team.distinct if len(data) > 1 else team.same) for data in results]

    def _one_by_one(self, arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        values = dict(zip(self.step.inputs, arguments))
        arguments.clear()
        run_steps(self._steps, values, team, runtime)
        return [values[slot] for slot in self.step.outputs]

    def _record(self, rows: Shape, threads: int, team: Team, runtime: Runtime) -> Any:
        def function(*placeholders: np.ndarray) -> list[np.ndarray]:
            arguments = [Rows.of(x, team.size) for x in placeholders]
            return [result.data for result in self._one_by_one(arguments, team, runtime)]

        return kernels.Routine(function, [(count, *x.shape) for count, x in zip(rows, self.step.inputs)], threads)
