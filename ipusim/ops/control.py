"""Ops that run subgraphs. Lowering replaces them, and autodiff has their gradients."""

from __future__ import annotations

from collections.abc import Sequence

from ipusim.graph import Graph, Tensor
from ipusim.op import Op
from ipusim.types import BOOL, TensorType, check


class Call(Op):
    callee: Graph

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        _check_matches(inputs, self.callee.inputs, f"input of graph '{self.callee.name}'")
        return [x.type for x in self.callee.outputs]


class Loop(Op):
    """Run `body` `count` times. Its outputs become its first inputs in the next iteration, and the loop's outputs.

    If `conditional`, the first of them is a boolean, and a replica stops before any iteration in which it is false.
    """

    body: Graph
    count: int
    conditional: bool = False

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        body = self.body
        carried = [x.type for x in body.outputs]
        _check_matches(inputs, body.inputs, f"input of graph '{body.name}'")
        _check_matches(carried, body.inputs[: len(carried)], f"loop-carried input of graph '{body.name}'")
        if self.conditional:
            _check_condition(carried[0])
        return carried


class If(Op):
    """The inputs are the condition, the arguments of `then`, and the arguments of `otherwise`."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: TensorType, *inputs: TensorType) -> list[TensorType]:
        _check_condition(condition)
        _check_matches(inputs, [*self.then.inputs, *self.otherwise.inputs], "input of the branches")
        outputs = [x.type for x in self.then.outputs]
        _check_matches(outputs, self.otherwise.outputs, "output of the else branch, from the then branch")
        return outputs


def subgraphs(op: Op) -> list[Graph]:
    """Return the graphs among an op's attributes, in the order of its fields."""
    return [value for value in vars(op).values() if isinstance(value, Graph)]


def _check_condition(x: TensorType) -> None:
    check(x.dtype == BOOL and x.size == 1, f"A condition must be one boolean, but got {x}.")


def _check_matches(given: Sequence[TensorType], expected: Sequence[Tensor], what: str) -> None:
    check(len(given) == len(expected), f"Expected one value for each {what} ({len(expected)}), but got {len(given)}.")
    for actual, tensor in zip(given, expected):
        fits = (actual.shape, actual.dtype) == (tensor.shape, tensor.dtype)
        check(fits, f"Expected {tensor.type} for '{tensor.id}', an {what}, but got {actual}.")
