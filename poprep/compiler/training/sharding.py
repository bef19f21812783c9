"""Where variables rest, and the two forms of a sharded one: whole, and each replica's shard."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from ipusim.arrays import zeros
from ipusim.errors import popart_exception
from ipusim.graph import Graph, Tensor
from ipusim.ops.collective import ReduceScatter, gather_shards
from ipusim.site import Site
from ipusim.state import Variable
from ipusim.types import TensorType
from ipusim.value import Value
from poprep.compiler.training.editing import is_written
from poprep.compiler.training.model import Model
from poprep.compiler.training.settings import Location, Locations
from poprep.host.weightless import FEWEST_LEFT_OUT, is_weightless, placeholder
from poprep_collectives import Grouping, Operator
from poprep_collectives.shards import shard_length


def variable_of(tensor: Tensor) -> Variable:
    """Return the Variable of a tensor that is known to be one."""
    return cast(Variable, tensor.variable)


def shard_count(variable: Variable, location: Location) -> int:
    """Return over how many replicas `location` would shard a variable that is not sharded yet."""
    if not location.is_sharded(variable.type.size) or not variable.type.rank:
        return 1
    size = variable.grouping.size
    shards = min(location.shards or size, size)
    if size % shards:
        raise popart_exception(
            f"'{variable.name}' is equal on groups of {size} replicas, so it cannot be sharded over a domain of "
            f"{shards}. Choose a shardingDomain whose size divides {size}."
        )
    return shards


def located(variable: Variable, location: Location, shards: int = 1) -> Variable:
    """Return a variable that is not sharded yet as `location` stores it: on or off chip, and in `shards` parts."""
    whole = variable.type
    variable = replace(variable, off_chip=location.is_off_chip(whole.size))
    if shards == 1:
        return variable
    shard = TensorType([shard_length(whole.size, shards)], whole.dtype, whole.shape)
    return replace(variable, type=shard, sharded=True, shards=shards)


def locate_weights(model: Model, locations: Locations) -> None:
    """Give each weight its location. Until `Run.gather_weights`, the ops that read a sharded one see its shard."""
    for tensor in model.ir.variables():
        variable = variable_of(tensor)
        if variable.role == "weight":
            location = locations.of(tensor.id, "weight")
            # What the forward pass writes, such as batch-norm statistics, differs between the replicas.
            tensor.variable = located(variable, location, 1 if is_written(tensor) else shard_count(variable, location))
            tensor.type = tensor.variable.type


def add_state(model: Model, variable: Variable, initial: np.ndarray | float) -> Tensor:
    """Add a variable that starts from its value in the model's file, if that is a checkpoint, or else `initial`."""
    shape = variable.host_shape
    saved = model.saved_state.get(variable.name)
    if saved is not None and saved.size != np.prod(shape):
        raise popart_exception(
            f"The model holds the optimizer state '{variable.name}' with shape {list(saved.shape)}, but this session "
            f"needs {list(shape)}. Use the replica groups that it was saved with, or remove that initializer."
        )
    if saved is not None:
        initial = saved.reshape(shape)
    return model.ir.main.add_variable(variable, filled(variable, initial))


def filled(variable: Variable, value: np.ndarray | float) -> np.ndarray:
    """Return a new host array for the variable."""
    shape, dtype = variable.host_shape, variable.type.dtype
    if is_weightless() and variable.type.size >= FEWEST_LEFT_OUT:
        return placeholder(shape, dtype)
    return np.full(shape, value, dtype) if np.ndim(value) or value else zeros(shape, dtype)


def shard_grouping(variable: Variable) -> Grouping | None:
    """The replicas that together hold one whole value, or None if each does."""
    return variable.grouping.split(variable.shards) if variable.sharded else None


def whole(tensor: Tensor) -> Tensor:
    """Gather the tensor if it is a sharded variable."""
    grouping = tensor.variable and shard_grouping(tensor.variable)
    return cast(Tensor, gather_shards(tensor, grouping, tensor.type.meta_shape)) if grouping else tensor


def own_shard(x: Value, grouping: Grouping) -> Value:
    """Return each replica's shard of a whole value, without communication."""
    return ReduceScatter(grouping, Operator.LOCAL, sharding=True)(x)


def mark_off_chip_activations(graph: Graph, locations: Locations) -> None:
    """Mark the forward ops whose outputs would wait in streaming memory for a later phase or the backward pass."""

    def waits(y: Tensor, site: Site) -> bool:
        return any(node.site.part == "backward" or node.site.phase != site.phase for node in y.consumers)

    for node in graph.nodes:
        if node.site.part == "forward" and not node.site.recompute:
            for y in (y for y in node.outputs if waits(y, node.site)):
                off_chip = locations.of(y.id, "activation").is_off_chip(y.type.size)
                if "location" in node.notes and y.id not in locations.by_name:
                    off_chip, _ = node.notes["location"]
                if off_chip:
                    node.site = replace(node.site, off_chip=True)
