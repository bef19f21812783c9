"""Moving variables between their host form, whole and one per group, and the replicas' rows and shards."""

from __future__ import annotations

import numpy as np

from ipusim.engine import Engine, Rows
from ipusim.engine.rows import selector
from ipusim.errors import popart_exception
from ipusim.formats import carrier
from ipusim.state import Variable
from poprep.session.distribution import Distribution
from poprep.session.uniformity import Uniformity
from poprep_collectives.shards import from_shards, to_shards


class DeviceVariables:
    """The device's copy of each variable. Reads that are not `is_local` need every rank, in the same order."""

    def __init__(self, engine: Engine, distribution: Distribution) -> None:
        self.engine = engine
        self.distribution = distribution
        self.variables = engine.program.variables
        self.uniformity = Uniformity(engine.program)

    def write(self, name: str, data: np.ndarray, copy: bool = True) -> None:
        """Load each replica with its group's value, or its shard of it. Without `copy`, never write to `data` again."""
        variable = self.variables[name]
        grouping = variable.grouping
        values = self._checked(variable, data, variable.host_shape).reshape(grouping.count, *variable.whole_shape)
        if variable.sharded:
            shards = to_shards(values, variable.shards).reshape(grouping.count * variable.shards, *variable.type.shape)
            self._write(variable, shards, variable.holdings, copy)
        else:
            self._write(variable, values, grouping.group_of, copy)

    def write_replicas(self, name: str, data: np.ndarray) -> None:
        """Load each replica with its own row of `data`, which is (replicas, *whole shape), or its shard of that."""
        variable, replicas = self.variables[name], np.arange(self.distribution.layout.replicas)
        rows = self._checked(variable, data, (len(replicas), *variable.whole_shape))
        if variable.sharded:
            shards = to_shards(rows, variable.shards)[replicas, variable.grouping.index_of % variable.shards]
            rows = shards.reshape(len(replicas), *variable.type.shape)
        self._write(variable, rows, replicas)

    def read(self, name: str) -> np.ndarray:
        """Return the value in the variable's retrieval mode."""
        variable = self.variables[name]
        if variable.all_replicas:
            rows = self.read_whole_replicas(name)
            return rows if len(rows) > 1 else rows[0, ...]
        if self.is_local(name) and not variable.sharded:
            own = variable.grouping.group_of[self.engine.team.replicas]
            return self._own_rows(variable, np.unique(own, return_index=True)[1]).reshape(variable.host_shape)
        return self.read_groups(name)

    def read_groups(self, name: str, root: int | None = None, copy: bool = True) -> np.ndarray:
        """Return the value of each group's first members, in the host shape; only on `root` if that is given.

        Without `copy` it may be the device's own memory: do not write to it.
        """
        variable = self.variables[name]
        holders = variable.grouping.members[:, : variable.shards]
        replicas = np.sort(holders, axis=None)
        rows = self._collect(variable, replicas, root, copy)
        if not len(rows):
            return rows
        if not np.array_equal(replicas, holders.reshape(-1)):
            rows = rows[np.searchsorted(replicas, holders.reshape(-1))]
        whole = from_shards(rows.reshape(*holders.shape, variable.type.size), variable.whole_shape)
        return whole.reshape(variable.host_shape)

    def read_replicas(self, name: str, root: int | None = None) -> np.ndarray:
        """Return every replica's value or shard; only on `root` if that is given."""
        return self._collect(self.variables[name], np.arange(self.distribution.layout.replicas), root)

    def read_whole_replicas(self, name: str, root: int | None = None) -> np.ndarray:
        """Like `read_replicas`, but a shard is joined with those that complete it."""
        variable, rows = self.variables[name], self.read_replicas(name, root)
        if not (variable.sharded and len(rows)):
            return rows
        runs = variable.grouping.split(variable.shards)
        return from_shards(rows[runs.members], variable.whole_shape)[runs.group_of]

    def read_some(self, name: str, replicas: np.ndarray) -> np.ndarray:
        """Return the value or shard of each of the ascending `replicas`."""
        return self._collect(self.variables[name], replicas, None)

    def is_local(self, name: str) -> bool:
        """Tell whether each rank can `read` the variable without the others."""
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

    def _write(self, variable: Variable, rows: np.ndarray, labels: np.ndarray, copy: bool = True) -> None:
        value = Rows.labelled(rows, labels[self.engine.team.replicas])
        data = value.data.astype(carrier(variable.type.dtype), copy=copy)
        self.engine.write(variable.name, Rows(data, value.sharing))
        self.uniformity.wrote(variable.name, labels)

    def _collect(self, variable: Variable, replicas: np.ndarray, root: int | None, copy: bool = True) -> np.ndarray:
        owned = self.distribution.layout.owned
        own = replicas[(replicas >= owned.start) & (replicas < owned.stop)] - owned.start
        rows = self._own_rows(variable, own, copy)
        return self.distribution.collect(rows, replicas, f"reading '{variable.name}'", root)

    def _own_rows(self, variable: Variable, positions: np.ndarray, copy: bool = True) -> np.ndarray:
        value = self.engine.read(variable.name)
        rows = value.sharing.row_of[positions]
        return value.data[rows if copy or not len(rows) else selector(rows)].astype(variable.type.dtype, copy=False)

    @staticmethod
    def _checked(variable: Variable, data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if (data.shape, data.dtype) != (shape, variable.type.dtype):
            raise popart_exception(
                f"Variable '{variable.name}' takes {variable.type.dtype.name}{list(shape)} from the host, "
                f"but was given {data.dtype.name}{list(data.shape)}."
            )
        return data
