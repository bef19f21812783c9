"""A PopXL program."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import numpy as np

import popdist.popart
from ipusim import graph as core
from popart import bindings as _ir
from poprep.job.distribution import check_replicas
from poprep_collectives import Grouping
from poprep_collectives.settings import POPART_DOT_CHECKS
from popxl.dot import to_dot
from popxl.graph import Graph
from popxl.module import Module
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tracing import trace

_IDS = itertools.count()


class Ir:
    """A main graph and its subgraphs, which run on `replication` replicas, or on those that poprun was given."""

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._core = self._pb_ir = _ir.Ir(owner=self)
        self._options = self._pb_ir.getSessionOptions()
        self._id = next(_IDS)
        self._graphs: dict[core.Graph, Graph] = {}
        self._subgraph_numbers = itertools.count()
        self._num_host_transfers = 1
        self._host_arrays: dict[str, np.ndarray] = {}
        """Each variable's value on the host."""
        self._stale: set[str] = set()
        """The variables that may be newer on the device."""
        self._remote_slots: dict[tuple[int, int], str] = {}
        """The source line of the variable in each remote buffer and entry that has one."""
        self._refusal = ""
        """What is wrong with the first op that could be built, but cannot be compiled."""
        self._has_warned_of_softmax = False
        if replication == "popdist":
            popdist.popart.configureSessionOptions(self._options)
        else:
            self.replication_factor = replication

    @property
    def id(self) -> int:
        """A number that no other Ir of this process has."""
        return self._id

    @property
    def main_graph(self) -> Graph:
        """The graph that `Session.run` executes. Add ops to it inside `with ir.main_graph:`."""
        return self._graph(self._core.main)

    @property
    def num_host_transfers(self) -> int:
        """How many slices of data each stream holds in one `Session.run`."""
        return self._num_host_transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        if operator.index(value) < 1:
            raise ValueError(f"num_host_transfers must be at least 1, but got {value}.")
        self._num_host_transfers = operator.index(value)

    @property
    def replication_factor(self) -> int:
        """The number of replicas, over all instances together."""
        return self._options.getGlobalReplicationFactor()

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        check_replicas(value)
        self._options.replicatedGraphCount = operator.index(value)
        self._options.enableReplicatedGraphs = bool(value > 1)

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas whose data this process feeds: under poprun its share, and otherwise all."""
        return self._options._local_replicas

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas that lie `stride` apart, by default as large as the stride allows."""
        return ReplicaGrouping(Grouping.strided(self.replication_factor, stride, group_size))

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        """Return the grouping in which replica i is in group `assignment[i]`. The groups must be equally large."""
        if len(assignment) != self.replication_factor:
            raise ValueError(
                f"Expected a group for each of {self.replication_factor} replicas, but got {len(assignment)}."
            )
        return ReplicaGrouping(Grouping(assignment))

    def create_graph(self, fn: Callable[..., Any] | Module, *args: Any, **kwargs: Any) -> Graph:
        """Trace `fn` into a subgraph. Tensors and TensorSpecs among the arguments become its inputs, in order."""
        function = fn.build if isinstance(fn, Module) else fn
        named = type(fn) if isinstance(fn, Module) else getattr(fn, "func", fn)
        graph = self.create_empty_graph(getattr(named, "__qualname__", type(named).__qualname__))
        trace(graph, function, args, kwargs)
        return graph

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """Return a new subgraph. Fill it inside `with graph:`, using `graph_input`, ops and `graph_output`."""
        stem = (name or "graph").replace(".<locals>", "")
        return self._graph(self._core.add_graph(f"{stem}_subgraph({next(self._subgraph_numbers)})"))

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """Return every stream made by `popxl.h2d_stream`, whether or not an op loads from it."""
        return {HostToDeviceStream(stream) for stream in self._core.streams.values() if stream.direction == "in"}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """Return every stream made by `popxl.d2h_stream`, whether or not an op stores to it."""
        return {DeviceToHostStream(stream) for stream in self._core.streams.values() if stream.direction == "out"}

    def dot_checkpoint(self, check: str, save_dir: str | os.PathLike[str] | None = None) -> None:
        """Draw the graphs as they are now in `<check>.dot`, unless POPART_DOT_CHECKS lists only other checks."""
        wanted = [name.strip() for name in os.environ.get(POPART_DOT_CHECKS.name, "ALL").split(":")]
        if "ALL" in wanted or check in wanted:
            folder = Path(save_dir or self._options.logDir or ".")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{quote(check, safe='')}.dot").write_text(to_dot(self._core), encoding="utf-8")

    def _graph(self, graph: core.Graph) -> Graph:
        if graph not in self._graphs:
            self._graphs[graph] = Graph(self, graph)
        return self._graphs[graph]

    def __eq__(self, value: object, /) -> bool:
        return self is value

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"
