"""Each collective as plain arithmetic on all replicas' data, `x` of shape (replicas, ...). No MPI."""

from __future__ import annotations

import numpy as np

from poprep_collectives.grouping import Grouping
from poprep_collectives.operators import Operator
from poprep_collectives.shards import to_shards
from poprep_collectives.tree import tree_reduce


def reduce_groups(x: np.ndarray, members: np.ndarray, operator: Operator) -> np.ndarray:
    """Return one reduced row per row of `members`, which lists the rows of `x` that form a group."""
    total = tree_reduce(operator.prepare(x)[members.T], operator.combine)
    return operator.finish(total, members.shape[1], x.dtype)


def all_reduce(x: np.ndarray, grouping: Grouping, operator: Operator) -> np.ndarray:
    """Give each replica the reduction over its group."""
    if operator is Operator.LOCAL:
        return x
    return reduce_groups(x, grouping.members, operator)[grouping.group_of]


def reduce_scatter(x: np.ndarray, grouping: Grouping, operator: Operator) -> np.ndarray:
    """Give each replica the shard of its group's reduction that matches its position in the group."""
    return to_shards(all_reduce(x, grouping, operator), grouping.size)[np.arange(len(x)), grouping.index_of]


def all_gather(x: np.ndarray, grouping: Grouping) -> np.ndarray:
    """Give each replica its group's data along a new axis: (replicas, group size, ...)."""
    return x[grouping.members][grouping.group_of]
