"""What a rank holds between runs: variables, other state, and the entries of remote buffers.

A run that fails is undone, which means keeping the old values until it ends. Past a budget that would double the
rank's memory, so the run gets the old values to overwrite. If it then fails, what it has used up is lost, and the store
refuses to go on until the host has written that again.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ipusim import spilling
from ipusim.arrays import owner_of
from ipusim.engine.deferred import Deferred
from ipusim.engine.mapped import Picked, is_same_view
from ipusim.engine.resident import resident_entries
from ipusim.engine.rows import Packed, Rows, Sharing
from ipusim.errors import popart_exception, popart_runtime_error
from ipusim.formats import from_carrier, widened
from ipusim.ops.transfer import RemoteLoad
from ipusim.program import Entry, Program, Region
from ipusim.types import TensorType, carrier
from poprep_collectives.settings import REMOTE_FOLDER, UNDO_MB

Key = str | tuple[int, int]
"""The name of a variable or of other state, or a remote buffer's id and entry."""

# Up to this many bytes of float32, narrow tensors rest wide, which saves converting them in every run.
_WIDE_BYTES = 128 << 20
# State that a run writes in slices is not copied for the undo if it is larger than this.
_COPIED_BYTES = 1 << 20
_FEWEST_PACKED = 1 << 12


class _Writes(NamedTuple):
    lendable: set[str]
    """The state that an entry replaces, and reads only through its arguments."""
    sliced: set[str]
    """That of which an op writes only a slice."""


class Store:
    """Each key has a value for all of this rank's replicas. One that was never written reads as zeros."""

    def __init__(self, program: Program, owned: range) -> None:
        self.buffers = program.buffers
        self.replicas = len(owned)
        self.overwritten: set[int] = set()
        """The ids of the arrays that the current run has written in place."""
        self._types = {name: v.type for name, v in program.variables.items()}
        self._types |= {n: x.type for e in program.entries.values() for n, x in zip(e.reads, e.region.parameters)}
        self._resident = resident_entries(program)
        self._names = {self._home(v.remote or name): name for name, v in program.variables.items()}
        self._values: dict[Key, Rows] = {}
        self._lost: set[Key] = set()
        self._undo: dict[Key, Rows | None] | None = None
        self._undo_bytes = 0
        self._spent: set[Key] = set()
        self._budget = UNDO_MB.number(popart_exception) << 20
        self._folder = spilling.chosen_folder()
        self._packs = _narrow_bytes(program, owned) > _WIDE_BYTES
        self.can_undo = _most_bytes(program, owned) <= self._budget
        """Every run that fails is undone."""
        self._writes: dict[Region, _Writes] = {}  # Filled on demand, as new constants bring a new engine.

    def __getitem__(self, key: Key) -> Rows:
        if (key := self._home(key)) in self._lost:
            raise self._refusal()
        if key in self._values:
            return self._values[key]
        type = self._type(key)
        return Rows.of(np.zeros((1, *type.shape), carrier(type.dtype)), self.replicas)

    def __setitem__(self, key: Key, value: Rows) -> None:
        """`value` may be in its own dtype or the carrier. A read-only file that the host gives is not copied."""
        key = self._home(key)
        if self._undo is not None:
            if _maps_file(value.memory):
                if key in self._values and is_same_view(value, self._values[key]):
                    return
                value = Rows(value.stored.copy(), value.sharing)  # It is another variable's file, which may change.
            if key not in self._undo:
                self._remember(key)
        self._values[key] = self.at_rest(value, self._type(key).dtype, self._folder if isinstance(key, tuple) else None)
        if self._undo is None:
            self._lost.discard(key)

    def at_rest(self, value: Rows, dtype: np.dtype, folder: os.PathLike[str] | None = None) -> Rows:
        """Return `value` in the form in which it is kept."""
        if isinstance(value, Picked) or (isinstance(value, Deferred) and folder is None and value.can_rest):
            return value
        data, wide = value.stored, carrier(dtype)
        if (folder or data.dtype != wide or dtype != wide) and not _maps_file(data):
            spills = folder is not None and data.size * dtype.itemsize >= spilling.FEWEST_BYTES
            if spills or (self._packs and data.size >= _FEWEST_PACKED):
                data = from_carrier(data, dtype)
            elif data.dtype != wide:
                data = widened(data)
            if spills:
                data = self._spilled(data)
        return (Rows if data.dtype == wide else Packed)(data, value.sharing)

    @property
    def is_intact(self) -> bool:
        return not self._lost

    def drop(self, key: Key) -> None:
        """Free a value, which reads as zeros from now on."""
        self._values.pop(self._home(key), None)

    def check_intact(self) -> None:
        """Raise if a failed run has used up some of the state, since the rest is then no whole set of weights."""
        if self._lost:
            raise self._refusal()

    def forget_failure(self) -> None:
        """Go on after a failed run, if the host has written the lost variables. Other lost state starts from zeros."""
        if not any(key in self._names for key in self._lost):
            self._lost.clear()

    def views(self, key: Key, array: np.ndarray) -> bool:
        """Tell whether the value is still read from the memory of `array`."""
        value = self._values.get(self._home(key))
        return value is not None and np.may_share_memory(value.memory, array)

    @contextmanager
    def running(self, entry: Entry) -> Iterator[list[Rows]]:
        """Give a run its arguments, and undo the block's writes if it raises."""
        self.check_intact()
        if entry.region not in self._writes:
            self._writes[entry.region] = _writes_of(entry, self._resident)
        lendable, sliced = self._writes[entry.region]
        arguments = [self[name] for name in entry.reads]
        sizes = {name: _private_bytes(self._values.get(name)) for name in (sliced if self.can_undo else lendable)}
        if sum(sizes.values()) <= self._budget:
            sizes = {name: sizes[name] for name in sliced if sizes.get(name, 0) > _COPIED_BYTES}
        loans = {name: _Loan(self._values.pop(name)) for name, size in sizes.items() if size >= spilling.FEWEST_BYTES}
        self._undo, self._undo_bytes, self._spent = {}, 0, set()
        try:
            yield arguments
        except BaseException:
            for key, old in self._undo.items():
                self._values.pop(key, None)
                if old is not None:
                    self._values[key] = old
            for name, loan in loans.items():
                if (old := loan.returned(self.overwritten)) is None:
                    self._spent.add(name)
                else:
                    self._values[name] = old
            self._lost = self._spent
            raise
        finally:
            self._undo = None
            self.overwritten.clear()

    def _remember(self, key: Key) -> None:
        assert self._undo is not None
        old = self._values.get(key)
        size = 0 if self.can_undo else _private_bytes(old)
        if size < spilling.FEWEST_BYTES or self._undo_bytes + size <= self._budget:
            self._undo[key], self._undo_bytes = old, self._undo_bytes + size
        else:
            self._undo[key] = None
            self._spent.add(key)

    def _spilled(self, data: np.ndarray) -> np.ndarray:
        assert self._folder
        try:
            data = spilling.copy_to_disk(data, self._folder)
        except OSError as error:
            raise popart_runtime_error(
                f"Cannot write {data.nbytes:,} bytes of a remote buffer to '{self._folder}': {error.strerror}. Make "
                f"room there, or set {REMOTE_FOLDER.name} to another folder."
            ) from None
        data.flags.writeable = False
        return data

    def _home(self, key: Key) -> Key:
        return key if isinstance(key, str) else self._resident.get(key, key)

    def _type(self, key: Key) -> TensorType:
        return self._types[key] if isinstance(key, str) else self.buffers[key[0]].type

    def _refusal(self) -> popart_runtime_error:
        key = min(self._lost, key=lambda key: (key not in self._names, str(key)))
        name = self._names.get(key, key)
        subject = f"'{name}'" if isinstance(name, str) else f"entry {name[1]} of remote buffer {name[0]}"
        more = f" and {len(self._lost) - 1} more" if len(self._lost) > 1 else ""
        return popart_runtime_error(
            f"A run failed while it was updating {subject}{more} in place. Write the weights from the host again, "
            f"or load a checkpoint. To undo such runs at the cost of memory, raise {UNDO_MB.name}."
        )


class _Loan:
    """Finds a value again without keeping it alive, since any holder would stop a run from overwriting it."""

    def __init__(self, value: Rows) -> None:
        data = value.stored
        owner = owner_of(data)
        self._owner = weakref.ref(owner)
        self._view = data.shape, data.dtype, data.ctypes.data - owner.ctypes.data
        self._kind: type[Rows] = type(value)
        self._sharing: Sharing = value.sharing

    def returned(self, overwritten: set[int]) -> Rows | None:
        if (owner := self._owner()) is None or id(owner) in overwritten:
            return None
        shape, dtype, offset = self._view
        return self._kind(np.ndarray(shape, dtype, owner.reshape(-1, order="A").view(np.uint8), offset), self._sharing)


def _maps_file(array: np.ndarray) -> bool:
    """Files are given to the engine read-only. Its own large zeros are mapped too, but writeable."""
    return not (array.flags.writeable or owner_of(array).flags.owndata)


def _private_bytes(value: Rows | None) -> int:
    return 0 if value is None or _maps_file(value.memory) else value.memory.nbytes


def _most_bytes(program: Program, owned: range) -> int:
    """What this rank's state would take as float32, if no two replicas shared any."""
    sizes = [x.type.size for entry in program.entries.values() for x in entry.region.results]
    return 4 * len(owned) * (sum(sizes) + sum(b.type.size * b.entries for b in program.buffers.values()))


def _narrow_bytes(program: Program, owned: range) -> int:
    """What this rank's narrow variables and remote buffers would take as float32."""
    variables = [v for v in program.variables.values() if carrier(v.type.dtype) != v.type.dtype]
    buffers = [b for b in program.buffers.values() if carrier(b.type.dtype) != b.type.dtype]
    copies = {v.name: len(set(v.holdings[owned.start : owned.stop].tolist())) for v in variables}
    in_buffers = sum(b.type.size * b.entries for b in buffers)
    return 4 * (sum(v.type.size * (copies[v.name] - bool(v.remote)) for v in variables) + in_buffers)


def _writes_of(entry: Entry, resident: Mapping[tuple[int, int], str]) -> _Writes:
    instructions = list(entry.region.walk())
    loaded = {resident.get((i.op.buffer, 0)) for i in instructions if isinstance(i.op, RemoteLoad)}
    lendable = set(entry.writes).intersection(entry.reads).difference(loaded)
    return _Writes(lendable, lendable & {i.inputs[i.op.overwrites or 0].name for i in instructions if i.op.writes_part})
