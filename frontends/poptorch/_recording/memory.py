"""What each torch tensor holds while a model is recorded.

Graph values never change, but tensors are written to, also through views. So tensors that share memory share one
`Memory`, whose value is replaced at each write. A view is a function of that value, applied again when it is stale.

A memory that depends on no input, weight or random number is a constant. It is a real tensor, on which PyTorch runs
ops at once, until the first write of something that only the device knows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from ipusim.graph import Graph, Tensor
from ipusim.op import Composite
from ipusim.ops.gather import Gather, Scatter
from ipusim.ops.shape import BroadcastTo, Detach, broadcast_to
from ipusim.ops.slicing import Split, UpdateSlice, spans_of
from ipusim.value import Value, constant, full
from poprep_collectives import Grouping
from poptorch._tensors import to_array, within_int32
from poptorch.poptorch_core import Error


class UnseenWrite(Composite):
    """The second input, whose gradient goes to the first: PyTorch does not differentiate a write under `no_grad`."""

    def expand(self, old: Value, new: Value) -> Value:
        return new

    def grad(self, dy: Value, old: Value, new: Value, y: Value) -> tuple[Value, None]:
        return dy, None


@dataclass(eq=False)
class Memory:
    """The elements of one tensor and of all its views."""

    tensor: torch.Tensor
    graph: Graph
    """Where it was made: the micro-batch, or the body of a loop or a branch."""
    value: Value | None = None
    """None while `tensor` really holds the data."""
    writes: int = 0
    grouping: Grouping | None = None
    """For a weight, the replicas that hold the same value."""

    def replace(self, value: Value | None) -> None:
        """Count a write, after which the memory holds `value`."""
        self.value, self.writes = value, self.writes + 1


@dataclass(eq=False)
class Alias:
    """One tensor's way of seeing a Memory."""

    tensor: torch.Tensor
    memory: Memory
    parent: Alias | None = None
    view: Callable[[Any], Any] | None = None
    """From the parent's value to this one's."""
    readings: list[Any] = field(default_factory=list)
    """The values that it has had since the last write: a view has one for each place."""
    _key: tuple[int, Hashable] | None = None
    _value: Any = None

    @property
    def root(self) -> Alias:
        """The tensor that autograd takes for the base of this one."""
        return self.parent.root if self.parent else self

    def read(self, place: Hashable) -> Any:
        """Return the present value. Each `place`, a block or a subgraph, derives its own views."""
        if self._key != (key := (self.memory.writes, place)):
            self._value = constant_of(self.tensor) if self.memory.value is None else self._derived(place)
            if self._key and self._key[0] != key[0]:
                self.readings = []
            self.readings.append(self._value)
            self._key = key
        return self._value

    def write(self, new: Value, place: Hashable) -> None:
        """Give these elements of the memory a new value, by undoing each step from the root to this view."""
        memory, root = self.memory, self.root
        if self.parent:
            if memory.value is None:
                memory.replace(constant_of(memory.tensor))
            part, whole = self.read(place), root.read(place)
            while part is not whole:
                new, part = _written_back(new, part)
        root._replace(new, place)

    def _derived(self, place: Hashable) -> Any:
        return self.view(self.parent.read(place)) if self.parent and self.view else self.memory.value

    def _replace(self, new: Value, place: Hashable) -> None:
        self.memory.replace(new)


@dataclass(eq=False)
class Detached(Alias):
    """A tensor with its parent's elements, but a history of its own: each sees the other's writes as constants."""

    _written: Value | None = None
    _written_at: int = -1

    @property
    def root(self) -> Alias:
        return self

    def _derived(self, place: Hashable) -> Any:
        assert self.parent
        if self._written_at == self.memory.writes:
            return self._written
        value = Detach()(self.parent.read(place))
        return UnseenWrite()(self._written, value) if self._written else value

    def _replace(self, new: Value, place: Hashable) -> None:
        assert self.parent
        self.parent.write(UnseenWrite()(self.parent.read(place), Detach()(new)), place)
        self._written, self._written_at = new, self.memory.writes


def constant_of(tensor: torch.Tensor) -> Value:
    """Return a Graph value with a real tensor's present data. What is only repeated is stored once."""
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    array = to_array(within_int32(distinct), "a constant in the model")
    if array.size and (array.reshape(-1, 1).view("u1") == array.reshape(-1)[:1].view("u1")).all():
        return full(
            tensor.shape, array.dtype, distinct.flatten()[0].item() if tensor.is_floating_point() else array.flat[0]
        )
    return broadcast_to(constant(array.copy()), tuple(tensor.shape))


def _written_back(new: Value, part: Tensor) -> tuple[Value, Tensor]:
    """Given a new value of `part`, return the new and the old value of what it was taken from."""
    assert part.producer
    op, (whole, *others) = part.producer.op, part.producer.inputs
    if isinstance(op, Split):
        start = sum(op.lengths[: cast(int, part.index_in(part.producer.outputs))])
        spans = spans_of(whole.shape, {op.axis: slice(start, start + part.shape[op.axis])})
        return UpdateSlice(spans)(whole, new), whole
    if isinstance(op, Gather):
        return Scatter(op.axis)(whole, others[0], new), whole
    if isinstance(op, BroadcastTo):
        raise Error("The model writes to an expanded tensor, whose elements share memory. Clone it first.")
    return cast(Value, op.write_back(new, whole)), whole
