"""Keeping the replicas' copies of a weight equal when `forward` writes to it."""

from __future__ import annotations

from collections.abc import Collection

import torch

from ipusim.graph import Tensor
from ipusim.op import Op
from ipusim.ops.collective import AllGather, AllReduce, Collective
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.transfer import HostLoad
from poprep_collectives import Grouping, Operator
from poptorch._arguments import input_grouping
from poptorch._recording.collective_ops import CopyToGroup, GroupOp, Reduce, Stack
from poptorch._recording.host_call import HostCall
from poptorch._recording.recorder import Recorder
from poptorch.options import Options


def rows_of_all_copies(recorder: Recorder, table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """An embedding's `max_norm` shrinks the rows that the whole batch reads, on every replica that has the table."""
    grouping = recorder.alias(table).memory.grouping
    return recorder.emit("AllGather", Stack(grouping), indices) if grouping and grouping.size > 1 else indices


def may_differ(value: Tensor, within: Grouping, drifting: Collection[Tensor], options: Options) -> bool:
    """Tell whether the members of a group can get different values. The `drifting` variables may differ anywhere."""
    inputs, replicas = input_grouping(options), options.replication_factor
    fed_alike = Grouping(
        inputs.assignment[r % replicas] + r // replicas * inputs.count for r in range(options._total_replicas)
    )
    pending, seen = [value] if within.size > 1 else [], {value}
    while pending:
        x = pending.pop()
        if x.variable and (x in drifting or not _covers(x.variable.grouping, within)):
            return True
        if x.producer is None or _covers(_made_equal(x.producer.op, fed_alike), within):
            continue
        op = x.producer.op
        if isinstance(op, HostLoad | HostCall | ReplicaIndex | Collective | GroupOp) and type(op) is not CopyToGroup:
            return True
        pending += set(x.producer.inputs) - seen
        seen.update(x.producer.inputs)
    return False


def _made_equal(op: Op, fed_alike: Grouping) -> Grouping | None:
    """Return the replicas that get the same result, whatever the op's inputs."""
    if isinstance(op, Stack | AllGather) or (isinstance(op, Reduce | AllReduce) and op.operator is not Operator.LOCAL):
        return op.grouping
    return fed_alike if isinstance(op, HostLoad) else None


def _covers(outer: Grouping | None, inner: Grouping) -> bool:
    """Tell whether each inner group lies within one outer group."""
    return outer is not None and bool((outer.group_of[inner.members] == outer.group_of[inner.members[:, :1]]).all())
