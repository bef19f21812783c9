"""Making tensors that no op produces: constants, variables and graph inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, cast

import numpy as np

from ipusim import state
from ipusim.types import TensorType
from popxl import dtypes
from popxl.checks import check_in_graph
from popxl.context import gcg
from popxl.replica_grouping import ReplicaGrouping, grouping_of
from popxl.tensor.base import Constant, Tensor, Variable
from popxl.tensor.spec import tensor_type
from popxl.utils import core_view, to_numpy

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
    array = host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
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
    """Append `t` to the outputs of the current graph."""
    graph = gcg()
    check_in_graph(graph, t=t)
    graph._core.outputs.append(t._core)


def host_copy(
    data: Any, dtype: dtypes.dtype | None, downcast: bool, log2_scale: int | None, nan_on_overflow: bool | None
) -> np.ndarray:
    """The array that holds a new variable's value on the host."""
    if not isinstance(data, np.memmap):
        return to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    return data


def describe_variable(
    array: np.ndarray, name: str | None, group: ReplicaGrouping | None, retrieval_mode: str | None
) -> state.Variable:
    graph = gcg()
    if graph != graph.main_graph:
        raise ValueError(
            f"You cannot initialise a variable tensor within a subgraph ('{graph.name}'). Create it in the main graph "
            "and pass it in as an input."
        )
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(f"Invalid retrieval_mode {retrieval_mode!r}: use 'one_per_group' or 'all_replicas'.")
    grouping = grouping_of(group, graph.ir.replication_factor)
    if grouping.count > 1 and array.shape[:1] != (grouping.count,):
        raise ValueError(
            f"The replica grouping has {grouping.count} groups, so the data needs a first axis of {grouping.count}, "
            f"with one value for each group, but its shape is {array.shape}."
        )
    type = TensorType(array.shape[grouping.count > 1 :], core_view(array).dtype)
    return state.Variable(graph._create_tensor_id(name), type, grouping, all_replicas=retrieval_mode == "all_replicas")


def add_variable(description: state.Variable, array: np.ndarray) -> Variable:
    graph = gcg()
    graph.ir._host_arrays[description.name] = array
    return cast(Variable, Tensor(graph._core.add_variable(description, core_view(array))))
