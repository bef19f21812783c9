"""Making tensors that no op produces: constants, variables and graph inputs."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from ipusim import state
from ipusim.types import Shape, TensorType
from poprep.compiler.autodiff import add_outputs
from poprep.host import arrays as host_arrays
from poprep.host.weightless import is_weightless, placeholder
from poprep_collectives import Grouping
from popxl import dtypes
from popxl.checks import check_in_graph
from popxl.context import gcg
from popxl.replica_grouping import ReplicaGrouping, grouping_of
from popxl.tensor.base import Constant, Tensor, Variable
from popxl.tensor.spec import tensor_type
from popxl.utils import core_view, downcast_np_dtypes, to_numpy

RetrievalMode = Literal["one_per_group", "all_replicas"]


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """Add a copy of `data` to the current graph."""
    graph = gcg()
    array = to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    return Constant(graph._core.constant(core_view(array), graph._create_tensor_id(name or "c")))


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """Add a variable to the main graph. With several groups, the first axis of `data` holds one value for each.

    `data` is copied, unless it is an `np.memmap`: then the file is the variable's host copy.
    """
    array = host_copy(data, dtype, downcast, replica_grouping, log2_scale, nan_on_overflow)
    return add_variable(describe_variable(array, name, replica_grouping, retrieval_mode), array)


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph. Writes to a `by_ref` input reach the caller."""
    graph = gcg()
    return Tensor(graph._core.add_input(graph._create_tensor_id(name), tensor_type(shape, dtype, meta_shape), by_ref))


def graph_output(t: Tensor) -> None:
    """Append `t` to the outputs of the current graph, and of the calls to it that exist."""
    graph = gcg()
    check_in_graph(graph, t=t)
    add_outputs(graph._core, [t._core])


def host_copy(
    data: Any,
    dtype: dtypes.dtype | None,
    downcast: bool,
    group: ReplicaGrouping | None,
    log2_scale: int | None,
    nan_on_overflow: bool | None,
) -> np.ndarray:
    """The array that holds a new variable's value on the host."""
    if is_weightless() and isinstance(data, np.ndarray) and data.size > 1:
        one = to_numpy(np.zeros(1, data.dtype), dtype, downcast, True, log2_scale, nan_on_overflow)
        return placeholder(data.shape, one.dtype)
    if not isinstance(data, np.memmap):
        return host_arrays.host_copy(to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow))
    when = "When passing a memory-mapped NumPy array,"
    if dtype is not None and dtype != dtypes.dtype.as_dtype(data):
        raise ValueError(f"{when} the `dtype` parameter, {dtype}, must be None or match the array's {data.dtype}.")
    if data.dtype in downcast_np_dtypes:
        raise ValueError(
            f"{when} the dtype {dtype} is not supported, as it requires downcasting the array's {data.dtype}. "
            f"Store the file as {downcast_np_dtypes[data.dtype]}."
        )
    if not data.flags.c_contiguous:
        raise ValueError(f"{when} it must already be in C-ordered, contiguous form. Create it with order='C'.")
    if group is not None and not group.is_const:
        logging.getLogger("popart.popxl").warning(
            "The data is copied, and its file will not be updated: you have passed np.memmap data and a non-const "
            "replica grouping."
        )
        return np.array(data)
    return data


def shape_on_replica(host_shape: Shape, grouping: Grouping) -> Shape:
    """Return the shape of one group's value, given that of the host's array."""
    if grouping.count > 1 and host_shape[:1] != (grouping.count,):
        raise ValueError(
            f"The replica grouping has {grouping.count} groups, so the data needs a first axis of {grouping.count}, "
            f"with one value for each group, but its shape is {host_shape}."
        )
    return host_shape[grouping.count > 1 :]


def describe_variable(
    array: np.ndarray, name: str | None, group: ReplicaGrouping | None, retrieval_mode: str | None
) -> state.Variable:
    """Check a new variable's arguments, and return the simulator's record of it."""
    graph = gcg()
    if graph != graph.main_graph:
        raise ValueError(
            f"You cannot initialise a variable tensor within a subgraph ('{graph.name}'). Create it in the main graph "
            "and pass it in as an input."
        )
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(f"Invalid retrieval_mode {retrieval_mode!r}: use 'one_per_group' or 'all_replicas'.")
    grouping = grouping_of(group, graph.ir.replication_factor)
    type = TensorType(shape_on_replica(array.shape, grouping), core_view(array).dtype)
    return state.Variable(graph._create_tensor_id(name), type, grouping, all_replicas=retrieval_mode == "all_replicas")


def add_variable(description: state.Variable, array: np.ndarray) -> Variable:
    """Add the variable to the main graph, with `array` as its value on the host."""
    graph = gcg()
    graph.ir._host_arrays[description.name] = array
    data = core_view(array).reshape(description.host_shape)
    return Variable(graph._core.add_variable(description, data))
