"""Clipping by the norm of a group of weights' gradients."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import cast

import numpy as np

from ipusim.errors import popart_exception
from ipusim.graph import Tensor
from ipusim.ops.collective import AllReduce
from ipusim.ops.elementwise import Maximum, Sqrt
from ipusim.site import Site
from ipusim.value import Value
from poprep.compiler import reserved
from poprep.compiler.optimizers.base import ClipGroup
from poprep.compiler.training.run import Run
from poprep.compiler.training.update import WeightUpdate
from poprep_collectives import Grouping

_FLOAT32 = np.finfo(np.float32)


def clip_members(groups: Sequence[ClipGroup], updates: Sequence[WeightUpdate], run: Run) -> list[list[WeightUpdate]]:
    """Return the updates of each group. A weight that is frozen or gets no gradient has none."""
    weights = [x.id for x in run.ir.variables() if x.variable and x.variable.role == "weight"]
    known = {*weights, *(name for name, x in run.tensors.items() if x.data is not None)}
    owners: dict[str, int] = {}
    for number, group in enumerate(groups):
        if unknown := sorted(set(group.weights or ()) - known):
            raise popart_exception(f"Clip group {number} names {unknown}, which are not weights of the model.")
        for name in weights if group.weights is None else group.weights:
            if owners.setdefault(name, number) != number:
                raise popart_exception(
                    f"The weight '{name}' is in clip groups {owners[name]} and {number}. Put each weight in one group."
                )
    members: list[list[WeightUpdate]] = [[] for _ in groups]
    for update in (update for update in updates if update.weight.id in owners):
        members[owners[update.weight.id]].append(update)
    return members


def clip(run: Run, number: int, max_norm: float, prepared: dict[WeightUpdate, Value]) -> dict[WeightUpdate, Value]:
    """Scale what the group's rules have prepared, so that its norm is at most `max_norm`."""
    squares, site = defaultdict[Grouping, list[Value]](list), Site()
    for update, x in prepared.items():
        with run.batch.building(site := update.applying):
            squares[update.summed_over].append(update.square_sum(update.rule.unscaled(update, x)))
    with run.batch.building(site):
        # With several groupings, a norm of each replica's own values would make a shared weight drift apart.
        is_joint = len(squares) > 1 or update.optimizer.joins_groups
        totals = {grouping: reduce(operator.add, values) for grouping, values in squares.items()}
        parts = [AllReduce(g.transpose())(x) if is_joint and g.count > 1 else x for g, x in totals.items()]
        norm = Sqrt()(reduce(operator.add, parts))
        limit = min(max_norm, float(_FLOAT32.max))  # Limits of infinity and 0 must not give NaN.
        factor = limit / Maximum()(norm, norm.lift(max(limit, float(_FLOAT32.tiny))))
    run.tensors[f"{reserved.GLOBAL_NORM}{number}"] = cast(Tensor, norm)
    clipped = {}
    for update, x in prepared.items():
        with run.batch.building(update.applying):
            clipped[update] = x * factor
    return clipped
