"""Tensors, variables and constants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from collectives.shards import shard_length
from ipusim import graph as core
from ipusim import state
from ipusim.ops.matmul import matmul
from ipusim.types import TensorType
from popxl import dtypes
from popxl.building import build
from popxl.context import gcg
from popxl.replica_grouping import ReplicaGrouping
from popxl.utils import to_numpy


def _binary(rule: Callable[..., Any], reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        other = other if isinstance(other, Tensor) else constant(other, self.dtype)
        return Tensor(build(rule, *(self._core, other._core)[:: -1 if reflected else 1]))

    return method


class Tensor:
    def __init__(self, tensor: core.Tensor) -> None:
        self._core = tensor

    @property
    def id(self) -> str:
        return self._core.id

    @property
    def shape(self) -> tuple[int, ...]:
        return self._core.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype.as_dtype(self._core.dtype)

    def strides(self) -> tuple[int, ...]:
        return tuple(int(np.prod(self.shape[i + 1 :])) * self._core.dtype.itemsize for i in range(len(self.shape)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self._core is other._core

    def __hash__(self) -> int:
        return hash(self._core)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__ = _binary(operator.truediv)
    __matmul__ = _binary(matmul)


class TensorByRef(Tensor):
    """As an annotation: writes to this input of a graph reach the caller."""


def constant(data: Any, dtype: dtypes.dtype | None = None, name: str | None = None) -> Tensor:
    return Tensor(gcg()._core.constant(to_numpy(data, dtype), name or "c"))


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
) -> Tensor:
    return _add_variable(to_numpy(data, dtype, downcast), name, replica_grouping, retrieval_mode, sharded=False)


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the handle for the session's reads and writes, and the shard for computing."""
    shard = _add_variable(to_numpy(data, dtype, downcast), name, replica_grouping, None, sharded=True)
    return shard, shard


def _add_variable(
    data: np.ndarray, name: str | None, group: ReplicaGrouping | None, retrieval_mode: str | None, sharded: bool
) -> Tensor:
    graph = gcg()
    grouping = (group or graph.ir.replica_grouping())._core
    if grouping.count > 1 and data.shape[:1] != (grouping.count,):
        raise ValueError(
            f"A variable with {grouping.count} groups needs that many rows, but its shape is {data.shape}."
        )
    type = TensorType(data.shape[grouping.count > 1 :], data.dtype)
    if sharded:
        type = TensorType([shard_length(type.size, grouping.size)], type.dtype, type.shape)
    spec = state.Variable(
        graph.ir._core.unique_name(name or "t"),
        type,
        grouping,
        grouping.size if sharded else 1,
        sharded,
        all_replicas=retrieval_mode == "all_replicas",
    )
    return Tensor(graph._core.add_variable(spec, data))
