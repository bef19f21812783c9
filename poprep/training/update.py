"""One weight's update: accumulation, the reduction over replicas, and sharding. Optimizers see none of these."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from collectives import Operator
from collectives.shards import shard_length
from ipusim.graph import Graph, Tensor
from ipusim.op import current_emitter
from ipusim.ops.collective import AllReduce, ReduceScatter, gather_shards
from ipusim.ops.shape import Assign
from ipusim.state import Role
from ipusim.types import FLOAT32, TensorType
from ipusim.value import Value, zeros_like
from poprep.optimizers.base import Optimizer


@dataclass(frozen=True)
class UpdateSettings:
    accumulation: int = 1
    mean: bool = False
    """Average gradients over micro-batches and replicas, rather than sum them."""
    shard_state_from: int | None = None
    """Shard the optimizer state of weights with at least this many elements."""


def assign(target: Value, value: Value) -> None:
    """Write `value` into `target`, in the graph that is being built."""
    cast(Graph, current_emitter()).add(Assign(), [cast(Tensor, target), cast(Tensor, value)], writes=0)


class WeightUpdate:
    def __init__(self, weight: Tensor, settings: UpdateSettings) -> None:
        assert weight.variable is not None
        self.weight = weight
        self.variable = weight.variable
        self.grouping = weight.variable.grouping
        self.settings = settings
        threshold = settings.shard_state_from
        self.sharded = threshold is not None and self.grouping.size > 1 and weight.type.size >= threshold

    def accumulate(self, gradient: Value) -> Value:
        """Add a micro-batch's gradient to the accumulator, if there is one. Return what `apply` should reduce."""
        if self.settings.accumulation == 1:
            return gradient
        total = self._add_variable("Accum___", self.weight.type, "accumulator")
        assign(total, total + gradient)
        return total

    def apply(self, optimizer: Optimizer, gradient: Value) -> None:
        grouping, weight = self.grouping, self.weight
        if self.sharded:
            reduced = ReduceScatter(grouping, Operator.ADD, sharding=True)(gradient)
            own = ReduceScatter(grouping, Operator.LOCAL, sharding=True)(weight)
        else:
            reduced, own = AllReduce(grouping)(gradient) if grouping.size > 1 else gradient, weight
        if self.settings.accumulation > 1:
            assign(gradient, zeros_like(gradient))
        divisor = self.settings.accumulation * grouping.replicas if self.settings.mean else 1
        new = optimizer.update(own.astype(FLOAT32), reduced.astype(FLOAT32), divisor, self).astype(weight.dtype)
        assign(weight, gather_shards(new, grouping, weight.shape) if self.sharded else new)

    def state(self, prefix: str, scalar: bool = False) -> Value:
        """A float32 variable that starts at zero: one number, or one for each element that this replica updates."""
        shape = self.weight.shape
        if scalar or not self.sharded:
            return self._add_variable(prefix, TensorType(() if scalar else shape, FLOAT32), "optimizer_state")
        shard = TensorType([shard_length(self.weight.type.size, self.grouping.size)], FLOAT32, shape)
        return self._add_variable(prefix, shard, "optimizer_state", sharded=True)

    def store(self, state: Value, value: Value) -> Value:
        assign(state, value)
        return value

    def _add_variable(self, prefix: str, type: TensorType, role: Role, sharded: bool = False) -> Tensor:
        shards = self.grouping.size if sharded else 1
        name = prefix + self.weight.id
        variable = replace(self.variable, name=name, type=type, role=role, sharded=sharded, shards=shards)
        return self.weight.graph.add_variable(variable, np.zeros(variable.host_shape, type.dtype))
