"""A PopXL program."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import popart
import popdist.popart
from collectives import Grouping
from ipusim import graph as core
from ipusim.op import as_tuple
from poprep.session.distribution import check_replicas
from popxl.graph import Graph
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor, TensorByRef


class Ir:
    def __init__(self, replication: int | str = 1) -> None:
        self._core = core.Ir()
        self._options = popart.SessionOptions()
        self.main_graph = Graph(self, self._core.main)
        self.num_host_transfers = 1
        if replication == "popdist":
            popdist.popart.configureSessionOptions(self._options)
            self._core.replicas = self._options.getGlobalReplicationFactor()
        else:
            self.replication_factor = int(replication)

    @property
    def replication_factor(self) -> int:
        return self._core.replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        check_replicas(value)
        self._core.replicas = self._options.replicatedGraphCount = value
        self._options.enableReplicatedGraphs = value > 1

    @property
    def instance_replication_factor(self) -> int:
        return self._options.replicatedGraphCount

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        return ReplicaGrouping(Grouping.strided(self.replication_factor, stride, group_size))

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        graph = Graph(self, self._core.add_graph(f"{fn.__name__}_subgraph"))
        signature = inspect.signature(fn)
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if isinstance(value, Tensor):
                by_ref = signature.parameters[name].annotation is TensorByRef
                bound.arguments[name] = Tensor(graph._core.add_input(name, value._core.type, by_ref))
        with graph:
            outputs = fn(*bound.args, **bound.kwargs)
        graph._core.outputs = [] if outputs is None else [output._core for output in as_tuple(outputs)]
        return graph
