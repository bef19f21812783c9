"""Values that are known while a model is imported: shapes, axes, ratios and what they are computed from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import numpy as np

from ipusim.eager import evaluate
from ipusim.graph import Node, Tensor
from ipusim.op import Composite, Op
from ipusim.value import Value

_CHEAP = 4096
"""Results of up to this many elements are folded although nothing needs them yet."""


class NotStatic(Exception):
    """A value depends on `tensor`, which is known only when the model runs."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Statics:
    """Evaluates tensors at import, and remembers the results and the initializers that they came from."""

    def __init__(self) -> None:
        self.outer: dict[Tensor, Tensor] = {}
        """For each input that a subgraph captures, the tensor of the enclosing graph."""
        self.weights: set[Tensor] = set()
        """The initializers. Folding leaves them alone, so each stays one named tensor whose value can be replaced."""
        self.needed: set[Tensor] = set()
        """The initializers whose values have shaped the graph."""
        self._values: dict[Tensor, np.ndarray] = {}

    def value(self, value: Value, freeze: bool = True) -> np.ndarray:
        """Compute a tensor now, or raise NotStatic. With `freeze`, the weights behind it become constants."""
        pending, leaves = [cast(Tensor, value)], set()
        values: dict[Tensor, np.ndarray] = {}
        while pending:
            tensor = pending[-1]
            source, node = self.outer.get(tensor), tensor.producer
            if tensor in self._values:
                values[tensor] = self._values[tensor]
            elif tensor.data is not None and tensor.data.shape == tensor.shape and _is_fixed(tensor, freeze):
                values[tensor] = tensor.data
                leaves.add(tensor)
            elif source is None and (node is None or not _can_evaluate(node)):
                raise NotStatic(tensor)
            elif missing := [x for x in (node.inputs if node else [source]) if x and x not in values]:
                pending += missing
                continue
            elif node and tensor not in values:
                values.update(zip(node.outputs, evaluate(node.op, [values[x] for x in node.inputs])))
            elif source:
                values[tensor] = values[source]
            pending.pop()
        for leaf in leaves & self.weights:
            leaf.variable = None
            self.needed.add(leaf)
        self._values.update(values)
        return values[cast(Tensor, value)]

    def known(self, value: Value) -> np.ndarray | None:
        """The value of a tensor that is a constant of the model. Unlike `value`, this freezes nothing."""
        tensor = self.origin(value)
        if tensor.variable or (tensor in self.weights and tensor not in self.needed):
            return None
        return self._values.get(tensor, tensor.data)

    def origin(self, value: Value) -> Tensor:
        """The tensor itself or, if a subgraph has captured it, the one that it stands for."""
        tensor = cast(Tensor, value)
        while tensor in self.outer:
            tensor = self.outer[tensor]
        return tensor

    def fold(self, nodes: Iterable[Node]) -> None:
        """Turn the outputs of these nodes into constants, where they are small or have been computed already."""
        for node in nodes:
            if not all(y in self._values for y in node.outputs):
                cheap = all(y.type.size <= _CHEAP for y in node.outputs) and _can_evaluate(node)
                if not cheap or not all(x.is_constant and x not in self.weights for x in node.inputs):
                    continue
            elif not node.outputs:
                continue
            for tensor, data in zip(node.outputs, [self.value(y) for y in node.outputs]):
                tensor.data, tensor.producer = data, None
            node.outputs = []
            node.graph.remove(node)


def _is_fixed(tensor: Tensor, freeze: bool) -> bool:
    return tensor.variable is None or (freeze and tensor.variable.role == "weight")


def _can_evaluate(node: Node) -> bool:
    kind = type(node.op)
    has_kernel = issubclass(kind, Composite) or kind.run is not Op.run or kind.run_row is not Op.run_row
    return has_kernel and not node.op.effect and node.writes is None
