"""The engine's collectives, with the gradients of the sum of all members' losses. No Program holds these ops.

PopART's own gradients take every member to have the same loss, and count it once.
"""

from __future__ import annotations

from ipusim.op import Composite
from ipusim.ops.collective import AllGather, AllReduce, ReduceScatter
from ipusim.ops.creation import ReplicaIndex
from ipusim.ops.elementwise import Equal
from ipusim.ops.gather import Gather
from ipusim.ops.shape import move_axis
from ipusim.types import INT32
from ipusim.value import Value, constant
from poprep_collectives import Grouping, Operator


class GroupOp(Composite, abstract=True):
    """Its effect keeps the recorder from taking its result for a constant."""

    grouping: Grouping
    effect = "collective"


class Position(GroupOp, abstract=True):
    """The replica's position in its group."""

    differentiable = False

    def expand(self) -> Value:
        return Gather(0)(constant(self.grouping.index_of.astype(INT32)), ReplicaIndex()().astype(INT32))


class Reduce(GroupOp, abstract=True):
    operator: Operator

    def expand(self, x: Value) -> Value:
        return AllReduce(self.grouping, self.operator)(x)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        if self.operator in (Operator.ADD, Operator.MEAN):
            return self(dy)
        total, is_extreme = AllReduce(self.grouping), Equal()(x, y).astype(dy.dtype)
        return total(dy) * is_extreme / total(is_extreme)  # As in torch.amax, tied members share the gradient.


class ReduceFromGroup(Reduce, abstract=True):
    """A sum whose gradient is equal on all members, so that summing that is a multiplication."""

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return dy * self.grouping.size


class CopyToGroup(GroupOp, abstract=True):
    """The mean leaves the sum of the members' gradients as it is, and makes them equal, as ReduceFromGroup needs."""

    def expand(self, x: Value) -> Value:
        return x

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return AllReduce(self.grouping, Operator.MEAN)(dy)


class Stack(GroupOp, abstract=True):
    """The members' values along a new first axis."""

    def expand(self, x: Value) -> Value:
        return AllGather(self.grouping)(x)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return SumAndDeal(self.grouping, Operator.ADD)(dy)


class SumAndDeal(GroupOp, abstract=True):
    """Member i gets entry i of the first axis of the sum or the mean."""

    operator: Operator

    def expand(self, x: Value) -> Value:
        return ReduceScatter(self.grouping, self.operator)(x).reshape(x.shape[1:])

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return Stack(self.grouping)(dy / self.grouping.size if self.operator is Operator.MEAN else dy)


class Exchange(GroupOp, abstract=True):
    """Entry j of member i's first axis becomes entry i of member j's."""

    def expand(self, x: Value) -> Value:
        by_receiver = move_axis(AllGather(self.grouping)(x), 1, 0)
        return ReduceScatter(self.grouping, Operator.LOCAL)(by_receiver).reshape(x.shape)

    def grad(self, dy: Value, x: Value, y: Value) -> Value:
        return self(dy)
