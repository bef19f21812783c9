"""The ops that give a value a gradient of the program's own. They lower to nothing, so no Program holds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any

from ipusim.graph import Graph, Node, Tensor
from ipusim.op import Composite, as_tuple
from ipusim.ops.shape import Identity
from ipusim.value import Value, constant, zeros_like


class Backward:
    """All of a model's recorded `backward` functions and hooks, in one Graph whose inputs are the gradients they get.

    They share it because one may read another's gradients, as a module's hook reads those of the module's outputs.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.copies: dict[Tensor, Value] = {}
        """What stands for each of the Graph's tensors in the backward pass that is being built."""

    def copy(self, wanted: Tensor) -> Value:
        """Return the tensor's value in the backward pass, adding those of the ops before it that are not there yet."""
        pending, needed = [wanted], set[Node]()
        while pending:
            x = pending.pop()
            if x in self.copies:
                continue
            if x.graph is not self.graph:
                self.copies[x] = x
            elif x.producer is None:  # A constant, or a gradient that nothing has contributed to.
                self.copies[x] = zeros_like(x) if x.data is None else constant(x.data)
            elif x.producer not in needed:
                needed.add(x.producer)
                pending += x.producer.inputs
        for node in sorted(needed, key=lambda node: node.serial):
            self.copies.update(zip(node.outputs, node.op.apply(*(self.copies[x] for x in node.inputs))))
        return self.copies[wanted]


class CustomGradient(Composite, abstract=True):
    """Returns its first `count` inputs, but gives their gradients, through `backward`, to its other inputs."""

    count: int
    given: tuple[Tensor, ...] = ()
    """The tensors of `backward` that stand for the gradients of the outputs."""
    results: tuple[Tensor | None, ...] = ()
    """Those that hold the gradients of the other inputs."""
    backward: Backward | None = field(default=None, repr=False)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return inputs[: self.count]

    def grad(self, dy: Any, *values: Value) -> list[Value | None]:
        assert self.backward
        self.backward.copies.update({x: value for x, value in zip(self.given, as_tuple(dy)) if value})
        return [None] * self.count + [x and self.backward.copy(x) for x in self.results]


class SavedForBackward(Identity, abstract=True):
    """A forward value that a Backward reads. Until that is copied it has no reader, and would be pruned."""

    effect = "saved for backward"
