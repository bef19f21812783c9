"""Computing a tensor while its model is being built."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from ipusim.eager import evaluate
from ipusim.graph import Node, Tensor
from ipusim.op import Composite, Op


class NotStatic(Exception):
    """A value depends on `tensor`, which is known only when the model runs."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def evaluate_into(known: dict[Tensor, np.ndarray], target: Tensor, variables: Container[Tensor]) -> set[Tensor]:
    """Add to `known` the value of `target` and of all that it follows from, or raise NotStatic and add nothing.

    It may follow from constants and from the initial values of `variables`. Return those that were newly read.
    """
    pending, leaves = [target], set()
    values: dict[Tensor, np.ndarray] = {}
    while pending:
        x, node = pending[-1], pending[-1].producer
        if x in known:
            values[x] = known[x]
        elif x.data is not None and x.data.shape == x.shape and (x.variable is None or x in variables):
            values[x] = x.data
            leaves.add(x)
        elif node is None or not can_evaluate(node):
            raise NotStatic(x)
        elif missing := [y for y in node.inputs if y not in values]:
            pending += missing
            continue
        elif x not in values:
            values.update(zip(node.outputs, evaluate(node.op, [values[y] for y in node.inputs])))
        pending.pop()
    known.update(values)
    return leaves


def can_evaluate(node: Node) -> bool:
    """Tell whether the node's outputs follow from its inputs alone."""
    kind = type(node.op)
    has_kernel = issubclass(kind, Composite) or kind.run is not Op.run or kind.run_row is not Op.run_row
    return has_kernel and not node.op.effect and node.writes is None
