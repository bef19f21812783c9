"""The steps that fold a block's share of a reduction, right after its input is made and while that is in cache."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ipusim import kernels
from ipusim.engine.deferred import Deferred
from ipusim.engine.exchange import add_to, start_reduction
from ipusim.engine.rows import Rows, Sharing, is_exclusive
from ipusim.engine.runs import is_compiled, join_runs
from ipusim.engine.sequence import Step
from ipusim.engine.team import Runtime, Team
from ipusim.kernels import suits_lines
from ipusim.op import Op
from ipusim.ops.collective import AllReduce, ReduceScatter
from ipusim.program import Instruction, Slot
from ipusim.types import FLOAT32, TensorType, carrier
from poprep_collectives import Operator
from poprep_collectives.reduction import Reduction, subtrees_of

Folded = dict[Instruction, Reduction]

_ROWS_AT_ONCE = 8


class _Folds(threading.local):
    """The partial sums of the thread that is running blocks."""

    reductions: Folded
    deferred: list[tuple[Instruction, Team, Deferred]]
    """What is folded later, for many blocks at once."""


_folds = _Folds()


class _BlockSum(Op, abstract=True):
    """The sum over a block that is one node of the tree. It can join a run, and so adds values that are in cache."""

    def is_compiled(self, x: TensorType) -> bool:
        return True


@contextmanager
def folding() -> Iterator[tuple[Folded, list[tuple[Instruction, Team, Deferred]]]]:
    """Collect what this thread's steps fold, and the formulas that they leave for `fold_deferred`."""
    outer = vars(_folds).copy()  # A loop among the steps may fold too.
    _folds.reductions, _folds.deferred = {}, []
    try:
        yield _folds.reductions, _folds.deferred
    finally:
        del _folds.reductions, _folds.deferred
        vars(_folds).update(outer)


def fold_deferred(deferred: list[tuple[Instruction, Team, Deferred]], folded: Folded) -> None:
    """Fold each collective's formulas in one pass over its result. This empties the list, to free them on the way."""
    blocks: dict[Instruction, list[tuple[np.ndarray, Rows]]] = {}
    while deferred:
        instruction, team, value = deferred.pop()
        blocks.setdefault(instruction, []).append((team.replicas, value))
    while blocks:
        instruction, parts = blocks.popitem()
        replicas = np.sort(np.concatenate([own for own, _ in parts]))
        parts = [(np.searchsorted(replicas, own), value) for own, value in parts]
        reduction = folded.setdefault(instruction, start_reduction(instruction))
        add_to(reduction, Deferred.joined(parts, Sharing.distinct(len(replicas))), replicas)


def with_folds(steps: list[Step], folds: list[Instruction]) -> list[Step]:
    """Insert a step that adds the block's values to each of `folds`. It has no result for an observer to see."""
    return _followed_by([_add_rows(instruction) for instruction in folds], steps)


def joined_with_folds(
    steps: list[Step], folds: list[Instruction], teams: Sequence[Team], keep: frozenset[Slot], deferred: set[Slot]
) -> list[Step]:
    """As `with_folds`, and join the steps into runs. `teams` are the blocks that will run them."""
    makers = {x: step for step in steps for x in step.outputs}
    sums, additions = [], []
    for instruction in folds:
        (x,) = instruction.inputs
        is_large = suits_lines(x.shape, x.dtype, x.type.size)
        if x not in deferred and (is_large or is_compiled(makers[x])) and _sums_nodes(instruction, teams):
            total = Slot(TensorType(x.shape, FLOAT32))
            summing = Instruction(_BlockSum(), (x,), (total,), instruction.site)
            sums.append(Step(summing, _sum_block, (x,), (total,)))
            additions.append(_add_node(instruction, total))
        else:
            additions.append(_add_rows(instruction))
    return _followed_by(additions, join_runs(_followed_by(sums, steps), keep | {s.inputs[0] for s in additions}))


def _followed_by(readers: list[Step], steps: list[Step]) -> list[Step]:
    """Put each reader right after the step that makes its input."""
    readers_of: dict[Slot, list[Step]] = {}
    for reader in readers:
        readers_of.setdefault(reader.inputs[0], []).append(reader)
    return [s for step in steps for s in (step, *(reader for x in step.outputs for reader in readers_of.get(x, ())))]


def _sums_nodes(instruction: Instruction, teams: Sequence[Team]) -> bool:
    op = instruction.op
    assert isinstance(op, AllReduce | ReduceScatter)
    is_sum = op.operator in (Operator.ADD, Operator.MEAN) and carrier(instruction.inputs[0].dtype) == FLOAT32
    return is_sum and all(team.size > 1 and len(subtrees_of(op.grouping, team.replicas)) == 1 for team in teams)


def _sum_block(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
    x = arguments[0].per_replica()
    while len(x) > 1:
        count = min(len(x), _ROWS_AT_ONCE)
        x = kernels.evaluate(_tree_sum, *(x[first::count] for first in range(count)))
    return [Rows(x, team.same)]


def _tree_sum(*terms: Any) -> Any:
    half = len(terms) // 2
    return _tree_sum(*terms[:half]) + _tree_sum(*terms[half:]) if half else terms[0]


def _add_node(instruction: Instruction, total: Slot) -> Step:
    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        reduction = _reduction(instruction)
        ((group, node, _),) = subtrees_of(reduction.grouping, team.replicas)
        reduction.tree(group).add(node, arguments[0].data.reshape(-1), scratch=True)
        return []

    return Step(instruction, perform, (total,), ())


def _add_rows(instruction: Instruction) -> Step:
    def perform(arguments: list[Rows], team: Team, runtime: Runtime) -> list[Rows]:
        scratch = is_exclusive(arguments, 0)
        if isinstance(value := arguments[0], Deferred):
            _folds.deferred.append((instruction, team, value))
        else:
            add_to(_reduction(instruction), value, team.replicas, scratch)
        return []

    return Step(instruction, perform, instruction.inputs, ())


def _reduction(instruction: Instruction) -> Reduction:
    if instruction not in _folds.reductions:
        _folds.reductions[instruction] = start_reduction(instruction)
    return _folds.reductions[instruction]
