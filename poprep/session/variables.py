"""Moving variables between their host form, whole and one per group, and the replicas' rows and shards."""

from __future__ import annotations

import numpy as np

from collectives.shards import from_shards, to_shards
from ipusim.engine import Engine, Rows
from ipusim.errors import popart_exception
from ipusim.formats import carrier
from ipusim.state import Variable
from poprep.session.distribution import Distribution
from poprep.session.uniformity import Uniformity


class DeviceVariables:
    """The device's copy of each variable. Reads that are not `is_local` need every rank, in the same order."""

    def __init__(self, engine: Engine, distribution: Distribution) -> None:
        self.engine = engine
        self.distribution = distribution
        self.variables = engine.program.variables
        self.uniformity = Uniformity(engine.program)

    def write(self, name: str, data: np.ndarray) -> None:
        """Load each replica with its group's value, or its shard of it."""
        variable = self.variables[name]
        grouping = variable.grouping
        values = self._checked(variable, data, variable.host_shape).reshape(grouping.count, *variable.whole_shape)
        if variable.sharded:
            shards = to_shards(values, variable.shards).reshape(grouping.count * variable.shards, *variable.type.shape)
            self._write(variable, shards, variable.holdings)
        else:
            self._write(variable, values, grouping.group_of)

    def write_replicas(self, name: str, data: np.ndarray) -> None:
        """Load each replica with its own row of `data`, which is (replicas, *shape on a replica)."""
        variable, replicas = self.variables[name], self.distribution.layout.replicas
        self._write(variable, self._checked(variable, data, (replicas, *variable.type.shape)), np.arange(replicas))

    def read(self, name: str) -> np.ndarray:
        """Return the value in the variable's retrieval mode."""
        variable = self.variables[name]
        if variable.all_replicas:
            rows = self.read_replicas(name)
            if variable.sharded:
                runs = variable.grouping.split(variable.shards)
                rows = from_shards(rows[runs.members], variable.whole_shape)[runs.group_of]
            return rows if len(rows) > 1 else rows[0, ...]
        if self.is_local(name) and not variable.sharded:
            own = variable.grouping.group_of[self.engine.team.replicas]
            return self._own_rows(variable, np.unique(own, return_index=True)[1]).reshape(variable.host_shape)
        return self.read_groups(name)

    def read_groups(self, name: str, root: int | None = None) -> np.ndarray:
        """Return the value of each group's first members, in the host shape; only on `root` if that is given."""
        variable = self.variables[name]
        holders = variable.grouping.members[:, : variable.shards]
        replicas = np.sort(holders, axis=None)
        rows = self._collect(variable, replicas, root)
        if not len(rows):
            return rows
        if not np.array_equal(replicas, holders.reshape(-1)):
            rows = rows[np.searchsorted(replicas, holders.reshape(-1))]
        whole = from_shards(rows.reshape(*holders.shape, variable.type.size), variable.whole_shape)
        return whole.reshape(variable.host_shape)

    def read_replicas(self, name: str, root: int | None = None) -> np.ndarray:
        """Return every replica's value or shard; only on `root` if that is given."""
        return self._collect(self.variables[name], np.arange(self.distribution.layout.replicas), root)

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

    def _write(self, variable: Variable, rows: np.ndarray, labels: np.ndarray) -> None:
        value = Rows.labelled(rows, labels[self.engine.team.replicas])
        self.engine.write(variable.name, Rows(value.data.astype(carrier(variable.type.dtype)), value.sharing))
        self.uniformity.wrote(variable.name, labels)

    def _collect(self, variable: Variable, replicas: np.ndarray, root: int | None) -> np.ndarray:
        owned = self.distribution.layout.owned
        own = replicas[(replicas >= owned.start) & (replicas < owned.stop)] - owned.start
        return self.distribution.collect(self._own_rows(variable, own), replicas, f"reading '{variable.name}'", root)

    def _own_rows(self, variable: Variable, positions: np.ndarray) -> np.ndarray:
        value = self.engine.read(variable.name)
        return value.data[value.sharing.row_of[positions]].astype(variable.type.dtype, copy=False)

    @staticmethod
    def _checked(variable: Variable, data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if (data.shape, data.dtype) != (shape, variable.type.dtype):
            raise popart_exception(
                f"Variable '{variable.name}' takes {variable.type.dtype.name}{list(shape)} from the host, "
                f"but was given {data.dtype.name}{list(data.shape)}."
            )
        return data
