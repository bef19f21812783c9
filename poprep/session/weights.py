"""The host's copy of each variable, and which of it and the device's is the newer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import numpy as np

from ipusim.arrays import zeros
from ipusim.engine import Rows
from ipusim.engine.mapped import Picked
from ipusim.formats import from_carrier
from ipusim.site import WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST
from ipusim.spilling import page_out
from ipusim.state import Variable
from poprep.host import weightless
from poprep.host.arrays import adopted, host_array, host_copy
from poprep.job.agreement import SEEDING_REMEDY, agree, checksum, describe, exchange
from poprep.session.device_variables import DeviceVariables
from poprep.session.viewed_files import ViewedFile

_viewers: weakref.WeakSet[HostWeights] = weakref.WeakSet()
"""Those whose device reads some variable straight from the user's file."""


class HostWeights:
    """Every transfer of weights goes through here. All ranks make the same calls, except to fetch what is local."""

    def __init__(
        self, device: DeviceVariables, values: Mapping[str, np.ndarray], stale: set[str] | None = None
    ) -> None:
        """With `stale`, a set that the front end shares, the arrays are the user's and are updated in place.

        Otherwise they are replaced and never written to, so that others may share them.
        """
        self.device, self.variables = device, device.variables
        self.in_place = stale is not None
        self.values = dict(values) if self.in_place else {name: adopted(x) for name, x in values.items()}
        """Each variable's value in its host shape."""
        device.host = self.values
        self.sent: set[str] = set()
        """The device has been given these."""
        self.stale = set() if stale is None else stale
        """The device's copy of these may be newer."""
        self.awaited: set[str] = set()
        """These must be sent before the next run."""
        self.is_attached = True
        """The next run uses the device's copies. If not, the host's are sent first, and so count as the newer."""
        self.lock = threading.RLock()
        """Held by runs and transfers, so that another thread sees the state between two of them."""
        self.after_loading: Callable[[], None] = lambda: None
        """Lets the front end follow when a checkpoint has been loaded."""
        self._by_replica: dict[str, np.ndarray] = {}
        self._restored: dict[str, tuple[Rows, int]] = {}
        self._unchecked: dict[str, str] = {}
        self._viewed: dict[str, ViewedFile] = {}

    @property
    def read_only(self) -> list[str]:
        """The variables whose host copy cannot be updated."""
        return [name for name, array in self.values.items() if self.in_place and not array.flags.writeable]

    def retrieved(self, name: str) -> np.ndarray:
        """Return the host's copy in the variable's retrieval mode."""
        if not is_read_per_replica(self.variables[name]):
            return self.values[name]
        if name not in self._by_replica:
            self._by_replica[name] = self._spread(name)
        return self._by_replica[name]

    def store(self, values: Mapping[str, np.ndarray]) -> None:
        """Give the host's copies these values. Unless they are updated in place, the arrays themselves are kept."""
        with self.lock:
            self._before_writing(values)
            for name, value in values.items():
                if self.in_place:
                    self.values[name][...] = value
                else:
                    self.values[name] = adopted(value)
                self._stored(name)

    def send(self, names: Collection[str] | None = None) -> None:
        """Send the host's values of `names`, by default of all variables, to the device."""
        with self.lock:
            names = list(self.values if names is None else names)
            agree(self.device.distribution, "a transfer of weights from the host", {"the list": repr(sorted(names))})
            if self.sent.difference(names):  # What the device holds of the others must survive the reload below.
                self.device.run_transfer(WEIGHTS_TO_HOST)
            for name in names:
                self._send(name)
                page_out(self.values[name])
            self._finish_writing(names)

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """Return new arrays with the device's values, in their retrieval mode. The host's copies are untouched."""
        arrays = {name: host_array(retrieved_shape(v := self.variables[name]), v.type.dtype) for name in names}
        self.read_into(arrays)
        return arrays

    def read_into(self, targets: Mapping[str, np.ndarray]) -> None:
        """Like `read`, into the caller's C-ordered arrays."""
        with self.lock:
            self._before_reading(targets)
            for name, array in targets.items():
                self.device.read_into(name, array, self.variables[name].all_replicas)

    def take_from(self, other: HostWeights, names: Collection[str]) -> None:
        """Move variables here, without a copy, from a session of the same replicas that declares them alike."""
        with self.lock, other.lock:
            for name in names:
                self.device.engine.write(name, other.device.engine.read(name))
                self.device.uniformity.sharing[name] = other.device.uniformity.sharing[name]
                self.values[name] = other.values[name]
                if name in other._unchecked:
                    self._unchecked[name] = other._unchecked[name]
            self.sent.update(names)
            other.drop(names)

    def drop(self, names: Collection[str]) -> None:
        """Free both copies of these variables. They must be stored and sent again before the next run."""
        with self.lock:
            for name in names:
                if name in self.sent:
                    self.device.engine.store.drop(name)
                self.values[name] = zeros(self.values[name].shape, self.values[name].dtype)
                self._unchecked.pop(name, None)
            self.sent.difference_update(names)

    def fetch(self, names: Collection[str]) -> None:
        """Update the host's copies from the device."""
        with self.lock:
            self._before_reading(names)
            for name in names:
                self._fetch(name)

    def stop_viewing(self, names: Collection[str]) -> None:
        """Give the device its own copy of those variables that it still reads from the user's file."""
        with self.lock:
            for name in self._viewed.keys() & set(names):
                if self._is_viewed(name):
                    self._viewed[name].check()
                    rows = self.device.engine.read(name)
                    self.device.engine.write(name, Rows(rows.stored.copy(), rows.sharing))
                self._viewed.pop(name, None)

    def before_run(self) -> dict[str, str]:
        """Describe the variables that were sent since the last run. Only now must ranks agree on them."""
        self._check_files()
        self.stale.update(self.values)
        return dict(sorted(self._unchecked.items()))

    def after_run(self) -> None:
        self._unchecked.clear()
        self._restored.clear()

    def snapshot(self, names: Collection[str], call: str, lasting: bool = False) -> dict[str, Rows]:
        """Return this rank's rows of the newest values, in their own dtype or the carrier. Every rank calls this.

        They are copied only if they must be `lasting`, and the user could write to their memory.
        """
        if self.device.is_weightless:
            weightless.refuse("save")
        with self.lock:
            self._check_files()
            unchecked = {f"variable '{name}'": self._unchecked[name] for name in names if self._unchecked.get(name)}
            agree(self.device.distribution, call, unchecked, SEEDING_REMEDY)
            if self.sent:
                self.device.run_transfer(WEIGHTS_TO_HOST)
            # A rank may have fetched its weights alone, so the ranks' views can differ.
            votes = exchange(self.device.distribution, [self._is_current_on_device(name) for name in names], call)
            result = {}
            for name, *on_device in zip(names, *votes.values()):
                rows = self.device.engine.read(name) if all(on_device) else self._host_rows(name)[0]
                is_exposed = lasting and self.in_place and np.may_share_memory(rows.memory, self.values[name])
                is_copied = is_exposed or isinstance(rows, Picked)
                result[name] = Rows(host_copy(rows.stored) if is_copied else rows.stored, rows.sharing)
            return result

    @contextmanager
    def loading(self, names: Collection[str]) -> Iterator[None]:
        """Call `write_rows` for each of `names` inside this block. Afterwards the session is ready to run."""
        with self.lock:
            if self.sent.difference(names):
                self.device.run_transfer(WEIGHTS_TO_HOST)
            self._before_writing(names)
            yield
            others = sorted(self.awaited)
            for name in others:
                self._send(name)
            self._finish_writing([*names, *others])
            self.after_loading()

    def write_rows(self, name: str, rows: Rows, per_replica: bool = False) -> None:
        """Give both the device and the host a new value, from this rank's rows of it. Every rank calls this.

        The rows are kept, and may be overwritten. `per_replica` says that members of a group have values of their own.
        """
        self.device.write(name, rows, per_replica)
        self.sent.add(name)
        self.awaited.discard(name)
        self._unchecked.pop(name, None)
        self._restored.pop(name, None)
        is_whole = self.device.is_local(name) or not self.device.distribution.is_confined
        if is_whole:
            self._fetch(name)
        if per_replica or not is_whole:  # The host's copy cannot express it, so it stands in until that is changed.
            self._restored[name] = rows, checksum(self.values[name])

    def _send(self, name: str) -> None:
        value = self.values[name]
        mapped = self.in_place and isinstance(value, np.memmap)
        rows, per_replica = self._host_rows(name, mapped)
        self._viewed.pop(name, None)
        if np.may_share_memory(rows.memory, value):
            if mapped:
                self._viewed[name] = ViewedFile(name, cast(np.memmap, value), self.device.distribution.layout.ranks > 1)
                _viewers.add(self)
            else:
                rows = Rows(rows.data.copy(), rows.sharing)
        self.device.write(name, rows, per_replica)
        if (mode := self.device.distribution.mode) != "local":
            self._unchecked[name] = describe(value) if mode == "spread" else ""  # Instances compare later.
        if name in self._by_replica and not per_replica:
            self._stored(name)

    def _finish_writing(self, names: Collection[str]) -> None:
        self.sent.update(names)
        self.stale.difference_update(names)
        self.awaited.difference_update(names)
        self.device.engine.store.forget_failure()
        self.device.run_transfer(WEIGHTS_FROM_HOST)

    def _host_rows(self, name: str, mapped: bool = False) -> tuple[Rows, bool]:
        if name in self._restored and self._restored[name][1] == checksum(self.values[name]):
            return self._restored[name][0], True
        return self.device.rows_of(name, self.values[name], mapped), False

    def _fetch(self, name: str) -> None:
        variable = self.variables[name]
        if self._is_viewed(name) and self.device.distribution.layout.ranks == 1:  # No run has changed it.
            self.stale.discard(name)
            return
        target = self.values[name] if self.in_place else host_array(variable.host_shape, variable.type.dtype)
        self._protect_others(name)
        self.device.read_into(name, target)
        self.values[name] = target
        self._stored(name)
        if is_read_per_replica(variable):
            self.device.read_into(name, self.retrieved(name), per_replica=True)

    def _stored(self, name: str) -> None:
        self.stale.discard(name)
        if isinstance(array := self.values[name], np.memmap) and array.flags.writeable:
            array.flush()
        if name in self._by_replica and self.in_place:
            self._by_replica[name][...] = self._spread(name)
        else:
            self._by_replica.pop(name, None)

    def _before_reading(self, names: Collection[str]) -> None:
        if remote := [name for name in names if not self.device.is_local(name)]:
            remedy = "These variables are held by several ranks, so all ranks must read the same ones together."
            agree(self.device.distribution, "a transfer of weights to the host", {"the list": repr(remote)}, remedy)
        self.device.engine.store.check_intact()
        self._check_files()
        self.device.run_transfer(WEIGHTS_TO_HOST)

    def _before_writing(self, names: Collection[str]) -> None:
        self.stop_viewing(names)
        for name in names:
            self._protect_others(name)

    def _protect_others(self, name: str) -> None:
        """Another session may be reading the file that is about to be written."""
        if file := getattr(self.values[name], "filename", None):
            for other in [other for other in _viewers if other is not self]:
                other.stop_viewing([x for x in other._viewed if other.values[x].filename == file])  # type: ignore[attr-defined]

    def _check_files(self) -> None:
        for name in filter(self._is_viewed, self._viewed):
            self._viewed[name].check()

    def _is_viewed(self, name: str) -> bool:
        return name in self._viewed and self.device.engine.store.views(
            self.variables[name].remote or name, self.values[name]
        )

    def _is_current_on_device(self, name: str) -> bool:
        if name not in self.sent or self.is_attached or name in self.stale:
            return name in self.sent
        # Replicas that differ within a group are kept, unless the host's copy has changed since it was fetched.
        variable, layout = self.variables[name], self.device.distribution.layout
        if variable.grouping.size == variable.shards:
            return False
        ours, theirs = self.device.rows_of(name, self.values[name]), self.device.engine.read(name)
        firsts = [
            r - layout.owned.start for r in variable.grouping.members[:, : variable.shards].flat if r in layout.owned
        ]
        return all(
            checksum(ours.data[ours.sharing.row_of[i]])
            == checksum(from_carrier(theirs.stored_rows(theirs.sharing.row_of[i : i + 1]), variable.type.dtype))
            for i in firsts
        )

    def _spread(self, name: str) -> np.ndarray:
        variable = self.variables[name]
        groups = np.asarray(self.values[name]).reshape(variable.grouping.count, *variable.whole_shape)
        return groups[variable.grouping.group_of]


def is_read_per_replica(variable: Variable) -> bool:
    """Tell whether the host reads more values of the variable than it writes."""
    return variable.all_replicas and variable.grouping.size > 1


def retrieved_shape(variable: Variable) -> tuple[int, ...]:
    """Return the shape in which the host reads a variable."""
    replicas = variable.grouping.replicas
    return (replicas, *variable.whole_shape) if variable.all_replicas and replicas > 1 else variable.host_shape
