"""Values that are known while a model is imported: shapes, axes, ratios and what they are computed from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import numpy as np

from ipusim.graph import Node, Tensor
from ipusim.value import Value
from poprep.compiler.evaluation import NotStatic, can_evaluate, evaluate_into

_CHEAP = 4096
"""Results of up to this many elements are folded although nothing needs them yet."""


class Statics:
    """Evaluates tensors at import, and remembers the results and the initializers that they came from."""

    def __init__(self) -> None:
        self.weights: set[Tensor] = set()
        """The initializers. Folding leaves them alone, so each stays one named tensor whose value can be replaced."""
        self.needed: set[Tensor] = set()
        """The initializers whose values have shaped the graph."""
        self._values: dict[Tensor, np.ndarray] = {}

    def value(self, value: Value, freeze: bool = True) -> np.ndarray:
        """Compute a tensor now, or raise NotStatic. With `freeze`, the weights behind it become constants."""
        leaves = evaluate_into(self._values, cast(Tensor, value), self.weights if freeze else ())
        for leaf in leaves & self.weights:
            leaf.variable = None
            self.needed.add(leaf)
        return self._values[cast(Tensor, value)]

    def value_or_none(self, value: Value, freeze: bool = True) -> np.ndarray | None:
        """Like `value`, but return None for a tensor that is known only when the model runs."""
        try:
            return self.value(value, freeze)
        except NotStatic:
            return None

    def known(self, value: Value) -> np.ndarray | None:
        """The value of a tensor that is a constant of the model. Unlike `value`, this freezes nothing."""
        tensor = cast(Tensor, value)
        if tensor.variable or (tensor in self.weights and tensor not in self.needed):
            return None
        return self._values.get(tensor, tensor.data)

    def fold(self, nodes: Iterable[Node]) -> None:
        """Turn the outputs of these nodes into constants, where they are small or have been computed already."""
        for node in nodes:
            if not all(y in self._values for y in node.outputs):
                cheap = all(y.type.size <= _CHEAP for y in node.outputs) and can_evaluate(node)
                if not cheap or not all(x.is_constant and x not in self.weights for x in node.inputs):
                    continue
            elif not node.outputs:
                continue
            for tensor, data in zip(node.outputs, [self.value(y) for y in node.outputs]):
                tensor.data, tensor.producer = data, None
            node.outputs = []
            node.graph.remove(node)
