"""The device's side of a session: its engine, and moving variables between their host form and the replicas' rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ipusim.engine import ArrayIO, Engine, HostIO, Rows, Sharing
from ipusim.engine.mapped import mapped_rows
from ipusim.engine.rows import selector
from ipusim.engine.team import Observer
from ipusim.errors import popart_exception
from ipusim.formats import from_carrier
from ipusim.program import Program
from ipusim.state import Variable
from poprep.host import weightless
from poprep.job.distribution import Distribution, translated_errors
from poprep.session.capacity import check_capacity
from poprep.session.uniformity import Uniformity
from poprep_collectives.transport import Messages


class DeviceVariables:
    """The device's copy of each variable. Reads that are not `is_local` need every rank, in the same order."""

    def __init__(self, program: Program, distribution: Distribution, observer: Observer | None = None) -> None:
        self.program = program
        self.distribution = distribution
        self.variables = program.variables
        self.uniformity = Uniformity(program)
        self.is_weightless = weightless.is_weightless()
        self.host: Mapping[str, np.ndarray] = {}
        """The host's values, by which the engine's need of memory is judged."""
        self._observer = observer
        self._owned = np.array(distribution.layout.owned)

    @cached_property
    def engine(self) -> Engine:
        """Made at first use, so that a session which is only reported on or exported needs no memory for it."""
        if self.is_weightless:
            weightless.refuse("run")
        check_capacity(self.program, self.distribution.layout, self.host)
        return Engine(self.program, self.distribution.layout, self.distribution.transport, self._observer)

    def run(
        self, entry: str, io: HostIO, shared_streams: frozenset[str] = frozenset(), engine: Engine | None = None
    ) -> None:
        with translated_errors():
            (engine or self.engine).run(entry, io)
        if self.distribution.mode == "spread":
            self.uniformity.ran(entry, shared_streams)

    def run_transfer(self, entry: str) -> None:
        """Run the ops, if any, that go with a transfer of weights, such as storing shards back to their buffers."""
        if entry in self.program.entries:
            self.run(entry, ArrayIO({}, {}))

    def replace_constants(self, values: Mapping[str, np.ndarray]) -> None:
        """Go on with other values of some constants, and the same state."""
        self.program = replace(self.program, constants={**self.program.constants, **values})
        if old := vars(self).pop("engine", None):
            self.engine.store = old.store

    def rows_of(self, name: str, data: np.ndarray, mapped: bool = False) -> Rows:
        """Cut this rank's rows from a host value. They are a view of it wherever that is possible.

        The rows of a `mapped` value are for the engine alone. They stay in its file, unless they need padding.
        """
        variable = self.variables[name]
        if (data.shape, data.dtype) != (variable.host_shape, variable.type.dtype):
            raise popart_exception(
                f"Variable '{name}' takes {variable.type.dtype.name}{list(variable.host_shape)} from the host, "
                f"but was given {data.dtype.name}{list(data.shape)}."
            )
        labels = variable.holdings[self._owned]
        sharing, size = Sharing.of(labels), variable.type.size
        held = labels[sharing.first]
        groups = np.asarray(data).reshape(variable.grouping.count, math.prod(variable.whole_shape))
        if groups.shape[1] == variable.shards * size:
            every = groups.reshape(len(groups) * variable.shards, *variable.type.shape)
            if mapped:
                every.flags.writeable = False
                return mapped_rows(every, held, sharing)
            rows = every[selector(held)]
        else:  # The last shards end in padding.
            rows = np.zeros((len(held), size), data.dtype)
            for row, (group, shard) in zip(rows, (divmod(label, variable.shards) for label in held.tolist())):
                part = groups[group, shard * size : (shard + 1) * size]
                row[: len(part)] = part
        return Rows(np.ascontiguousarray(rows).reshape(len(held), *variable.type.shape), sharing)

    def write(self, name: str, rows: Rows, per_replica: bool = False) -> None:
        """Give the engine these rows to keep. Unless `per_replica`, replicas of one group have been given the same."""
        self.engine.write(name, rows)
        replicas = np.arange(self.program.replicas)
        self.uniformity.wrote(name, replicas if per_replica else self.variables[name].holdings)

    def read_into(self, name: str, target: np.ndarray, per_replica: bool = False) -> None:
        """Fill a C-ordered array with each group's whole value, as its first members have it, or each replica's."""
        variable, grouping = self.variables[name], self.variables[name].grouping
        if grouping.count == 1 and not (per_replica or variable.sharded) and self.is_local(name):  # The usual case.
            target.reshape(-1)[...] = from_carrier(
                self.engine.read(name).stored_rows(slice(1)).reshape(-1), target.dtype
            )
            return
        if per_replica:
            runs = grouping.split(variable.shards)
            holders = runs.members[runs.group_of]
        elif self.is_local(name) and not variable.sharded:
            holders = self._owned[np.unique(grouping.group_of[self._owned], return_index=True)[1], None]
        else:
            holders = grouping.members[:, : variable.shards]
        shares = per_replica or not self.is_local(name)
        self._gather(variable, holders, math.prod(variable.whole_shape), target, shares)

    def read_some(self, name: str, replicas: np.ndarray) -> np.ndarray:
        """Return the value or shard of each of `replicas`."""
        type = self.variables[name].type
        result = np.empty((len(replicas), *type.shape), type.dtype)
        self._gather(self.variables[name], replicas[:, None], type.size, result, shares=True)
        return result

    def is_local(self, name: str) -> bool:
        """Tell whether each rank can read the variable without the others."""
        variable, layout = self.variables[name], self.distribution.layout
        if layout.ranks == 1:
            return True
        groups_by_rank = variable.grouping.group_of.reshape(layout.ranks, layout.per_rank)
        if variable.sharded or variable.all_replicas:
            return False
        if any(len(set(groups)) < variable.grouping.count for groups in groups_by_rank.tolist()):
            return False
        # As in PopART, an instance reads its own replicas, whether or not the other instances' are equal.
        return self.distribution.mode == "instances" or self.uniformity.is_uniform(name)

    def _gather(self, variable: Variable, holders: np.ndarray, length: int, target: np.ndarray, shares: bool) -> None:
        """Join the rows of each line of `holders` into `length` elements of `target`, with no copy on the way."""
        layout, size = self.distribution.layout, variable.type.size
        value, flat, replicas = self.engine.read(variable.name), target.reshape(-1), holders.reshape(-1)
        lengths = np.tile(np.clip(length - np.arange(holders.shape[1]) * size, 0, size), len(holders))
        ends, ranks = np.cumsum(lengths), replicas // layout.per_rank
        breaks = np.flatnonzero((np.diff(ranks) != 0) | (lengths[:-1] != size)) + 1
        sends: list[np.ndarray] = []
        receives: Messages = {}
        for first, stop in zip([0, *breaks], [*breaks, len(replicas)]):
            if not len(part := flat[ends[first] - lengths[first] : ends[stop - 1]]):
                continue
            if ranks[first] == layout.rank:
                rows = value.stored_rows(selector(value.sharing.row_of[replicas[first:stop] - layout.owned.start]))
                part[...] = from_carrier(rows.reshape(-1)[: len(part)], target.dtype)
                sends.append(part)
            else:
                receives.setdefault(int(ranks[first]), []).append(part)
        if shares and layout.ranks > 1:
            peers = [rank for rank in self.distribution.ranks if rank != layout.rank and sends]
            with translated_errors():
                self.distribution.transport.exchange(
                    dict.fromkeys(peers, sends), receives, f"reading '{variable.name}'"
                )
