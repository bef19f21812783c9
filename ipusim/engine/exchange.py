"""Collective instructions, on values that are rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ipusim.engine.deferred import Deferred
from ipusim.engine.invoking import finished
from ipusim.engine.rows import Rows, Selector, Sharing, selector
from ipusim.engine.team import Runtime, Team
from ipusim.ops.collective import AllGather, AllReduce, Collective, ReduceScatter
from ipusim.program import Instruction
from ipusim.types import carrier
from poprep_collectives import Grouping, Operator, distributed
from poprep_collectives.buckets import Part, bucketed
from poprep_collectives.reduction import Reduction
from poprep_collectives.reference import reduce_groups
from poprep_collectives.shards import to_shards


def reduces(op: object) -> bool:
    """Tell whether blocks can fold the op's input as they make it."""
    return isinstance(op, AllReduce | ReduceScatter) and op.operator is not Operator.LOCAL


def communicates(op: object) -> bool:
    return reduces(op) or isinstance(op, AllGather)


def start_reduction(instruction: Instruction) -> Reduction:
    op = instruction.op
    assert isinstance(op, AllReduce | ReduceScatter)
    return Reduction(op.grouping, op.operator, carrier(instruction.inputs[0].dtype))


def add_to(reduction: Reduction, value: Rows, replicas: np.ndarray, scratch: bool = False) -> None:
    """Fold in the value of `replicas`. `scratch` allows it to be overwritten."""
    if isinstance(value, Deferred) and _sums_terms(reduction, value):
        value.add_to(reduction, replicas)
    else:
        reduction.add(replicas, value.data, value.sharing.row_of, scratch)


def run_collectives(
    instructions: Sequence[Instruction], operands: Sequence[Rows | Reduction], team: Team, runtime: Runtime
) -> list[Rows]:
    """Run independent collectives through one exchange. An operand may be a reduction that blocks have folded."""
    results: dict[Instruction, Rows] = {}
    exchanged: dict[Instruction, Rows | Reduction] = {}
    for instruction, operand in zip(instructions, operands):
        op = _op_of(instruction)
        if not communicates(op) or runtime.layout.keeps_local(op.grouping):
            results[instruction] = _within_rank(instruction, operand, team)
        else:
            exchanged[instruction] = operand
    for instruction, data in _exchange(exchanged, team, runtime).items():
        op = _op_of(instruction)
        sharing = team.distinct if isinstance(op, ReduceScatter) else _by_group(op.grouping, team.key)
        results[instruction] = Rows(data.reshape(len(data), *instruction.outputs[0].shape), sharing)
    for instruction, rows in results.items():
        if reduces(instruction.op):  # The others only move values, which may stay packed.
            data = finished(rows.data, instruction, instruction.outputs[0], runtime.program.numerics)
            results[instruction] = Rows(data, rows.sharing)
    return [results[instruction] for instruction in instructions]


def gather(value: Rows, grouping: Grouping, team: Team, runtime: Runtime, label: str) -> tuple[list[int], np.ndarray]:
    """Return the team's groups, and the values of all members of each."""
    exchange = distributed.all_gather(value.data, value.sharing.row_of, grouping, team.replicas, runtime.layout)
    (gathered,) = distributed.run_together([exchange], runtime.transport, label)
    return distributed.groups_of(grouping, team.replicas), gathered


def result_sharing(op: Collective, operand: Sharing, team: Team) -> Sharing:
    """The sharing of the result, for a collective whose groups lie within the team."""
    sharing = _equal_groups(op.grouping, team.key, operand)[0] if communicates(op) else operand
    return sharing.join(_by_position(op.grouping, team.key)) if isinstance(op, ReduceScatter) else sharing


def _op_of(instruction: Instruction) -> Collective:
    assert isinstance(instruction.op, Collective)
    return instruction.op


def _within_rank(instruction: Instruction, operand: Rows | Reduction, team: Team) -> Rows:
    op, shape = _op_of(instruction), instruction.inputs[0].shape
    if isinstance(operand, Reduction):
        operand = _totals(operand, _by_group(op.grouping, team.key), team).reshaped(shape)
    elif communicates(op):
        sharing, members, in_order = _equal_groups(op.grouping, team.key, operand.sharing)
        if not isinstance(op, AllReduce | ReduceScatter):
            gathered = operand.stored[in_order]  # Shards that lie in order are not copied.
            operand = operand.like(gathered.reshape(*members.shape, *shape), sharing)
        elif op.grouping.count == 1 or _sums_terms(op, operand):  # A tree copies nothing, and knows equal members.
            operand = _totals(_folded(instruction, operand, team).reduction, sharing, team).reshaped(shape)
        else:
            operand = Rows(reduce_groups(operand.data, members, op.operator), sharing)
    if not isinstance(op, ReduceScatter):
        return operand
    sharing, wanted = _own_shards(op.grouping, team.key, operand.sharing)
    shards = to_shards(operand.stored, op.grouping.size)
    shards = shards.reshape(len(shards) * op.grouping.size, shards.shape[2])
    # A view of only some shards would keep all of them alive.
    return operand.like(shards[wanted] if sharing.count == len(shards) else shards[wanted].copy(), sharing)


def _totals(reduction: Reduction, sharing: Sharing, team: Team) -> Rows:
    """Finish the tree of the group behind each row of `sharing`."""
    trees = map(reduction.trees.pop, reduction.grouping.group_of[team.replicas[sharing.first]].tolist())
    totals = [reduction.operator.finish(tree.root(), tree.size, reduction.dtype) for tree in trees]
    return Rows(np.stack(totals) if len(totals) > 1 else totals[0][None], sharing)


def _exchange(
    operands: dict[Instruction, Rows | Reduction], team: Team, runtime: Runtime
) -> dict[Instruction, np.ndarray]:
    if not operands:
        return {}
    replicas, layout = team.replicas, runtime.layout
    alone: dict[Instruction, distributed.Exchange] = {}
    parts: dict[Instruction, Part] = {}
    for instruction, operand in operands.items():
        op = _op_of(instruction)
        if isinstance(op, AllGather):
            assert isinstance(operand, Rows)
            rows, row_of = operand.data, operand.sharing.row_of
            alone[instruction] = distributed.all_gather(rows, row_of, op.grouping, replicas, layout)
        elif isinstance(op, ReduceScatter):
            reduction, elements = _folded(instruction, operand, team)
            alone[instruction] = distributed.reduce_scatter(reduction, replicas, elements, layout)
        else:
            parts[instruction] = _folded(instruction, operand, team)
    buckets = bucketed(parts, layout)
    joined = [distributed.all_reduce(bucket.reduction, replicas, bucket.elements, layout) for bucket in buckets]
    label = " and ".join(dict.fromkeys(_op_of(instruction).name for instruction in operands))
    received = distributed.run_together([*alone.values(), *joined], runtime.transport, label)
    results = dict(zip(alone, received))
    for bucket, totals in zip(buckets, received[len(alone) :]):
        results |= bucket.split(totals)
    return results


def _folded(instruction: Instruction, operand: Rows | Reduction, team: Team) -> Part:
    if isinstance(operand, Rows):
        add_to(reduction := start_reduction(instruction), operand, team.replicas)
        operand = reduction
    return Part(operand, instruction.inputs[0].type.size)


def _sums_terms(reduction: AllReduce | ReduceScatter | Reduction, value: Rows) -> bool:
    return isinstance(value, Deferred) and reduction.operator in (Operator.ADD, Operator.MEAN)


@lru_cache(maxsize=8192)
def _by_group(grouping: Grouping, team_key: bytes) -> Sharing:
    return Sharing.of(grouping.group_of[np.frombuffer(team_key, np.intp)])


@lru_cache(maxsize=8192)
def _by_position(grouping: Grouping, team_key: bytes) -> Sharing:
    return Sharing.of(grouping.index_of[np.frombuffer(team_key, np.intp)])


@lru_cache(maxsize=8192)
def _equal_groups(grouping: Grouping, team_key: bytes, operand: Sharing) -> tuple[Sharing, np.ndarray, Selector]:
    """Groups whose members hold the same rows get the same result.

    Return that sharing, the rows of each result's members, and all of those in one selector.
    """
    replicas, groups = np.frombuffer(team_key, np.intp), _by_group(grouping, team_key)
    members = grouping.members[grouping.group_of[replicas[groups.first]]]
    rows = operand.row_of[np.searchsorted(replicas, members)]
    kinds = Sharing.of(rows)
    return Sharing.of(kinds.row_of[groups.row_of]), rows[kinds.first], selector(rows[kinds.first].reshape(-1))


@lru_cache(maxsize=8192)
def _own_shards(grouping: Grouping, team_key: bytes, operand: Sharing) -> tuple[Sharing, Selector]:
    """Return the sharing of the replicas' own shards, and which they are among the shards of all rows."""
    sharing = operand.join(_by_position(grouping, team_key))
    positions = grouping.index_of[np.frombuffer(team_key, np.intp)[sharing.first]]
    return sharing, selector(operand.row_of[sharing.first] * grouping.size + positions)
