"""What every kind of file, and a mapping in memory, looks like to the code that loads or converts it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import Self

from ipusim.errors import popart_exception
from ipusim.state import Role
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.origins import mark_array, marked_name, origin_of
from poprep.compiler import reserved
from poprep.files.container import Stored
from poprep.files.dtypes import as_array
from poprep.job.agreement import checksum
from poprep_collectives import Grouping

_ROLES: dict[str, Role] = {
    reserved.SEED: "seed",
    reserved.ROUNDING_STATE: "rng_state",
    reserved.LOSS_SCALE_FACTOR: "loss_scale",
    reserved.LOSS_SCALE_COUNTER: "loss_scale",
}


def role_by_name(name: str) -> Role:
    """Return the role of a tensor in a format that records none."""
    return _ROLES.get(name, "optimizer_state" if reserved.STATE_NAME.fullmatch(name) else "weight")


@dataclass(frozen=True)
class Listed:
    """What is known of a tensor without reading it."""

    role: Role
    stored: Stored
    grouping: Grouping | None = None
    """None if it does not come from a session."""
    per_replica: bool = False
    """Every replica's value is there too, because the members of a group differed."""
    optimizer: str | None = None
    """For optimizer state, the kind of optimizer that kept it, if that was recorded."""
    frozen: bool = False
    """It was a constant of the session."""
    scale: float | None = None
    """For optimizer state, the factor that it carries because of loss or velocity scaling, if that was recorded."""
    entry: tuple[int, str] | None = None
    """For optimizer state, the parameter's number and the key under which the optimizer's `state_dict` has it."""
    tie: str | None = None
    """The names of a tied weight all have the same text here. In a file it is the name that holds the value."""

    @property
    def describes_optimizer(self) -> bool:
        """Whether it says something of an optimizer that the tensor's name and value do not."""
        return bool(self.optimizer or self.scale)


def tied_names(listed: Mapping[str, Listed]) -> dict[str, list[str]]:
    """Return the first name of every tensor, with its further names."""
    firsts: dict[str, str] = {}
    names: dict[str, list[str]] = {}
    for name, x in listed.items():
        first = name if x.tie is None else firsts.setdefault(x.tie, name)
        names[first] = [*names[first], name] if first in names else []
    return names


class Source(Mapping[str, np.ndarray]):
    """Tensors by name, each of which is read when it is asked for. Close it, or use it in a `with` block."""

    label: str
    """How messages refer to it."""
    listed: dict[str, Listed]
    replicas: int | None = None
    """The replica count of the session that was saved, if one was."""
    stamp: list[int] | None = None
    """Equal on two ranks only if they have the very same file open. None if there is no file."""
    has_frozen_weights = False
    """It was saved from a session, by a release that saves frozen weights."""
    has_whole_model = True
    """False if it was saved from a session without its model's description, and so lacks the unused tensors."""
    only: list[str] | None = None
    """If a part of a session was saved, the patterns that chose it."""
    _latest: tuple[str, np.ndarray] | None = None

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """Return a listed tensor. It may be read-only, or someone else's memory."""

    @property
    def metadata(self) -> Any:
        """What was saved beside the tensors, or None."""
        return None

    @property
    def extras(self) -> Extras:
        """The states of the run's other objects."""
        return Extras()

    def per_replica(self, name: str) -> np.ndarray | None:
        """Return every replica's value, or None if the members of each group were equal."""
        return None

    def read_part(self, name: str, start: int, out: np.ndarray, per_replica: bool = False) -> None:
        """Fill the flat array `out` from the flat index `start` of a tensor, or of all replicas' values of it."""
        if not self._latest or self._latest[0] != name:
            self._latest = None  # Lets go of one tensor before the next is read.
            self._latest = name, np.ravel(self.read(name))
        out[...] = self._latest[1][start : start + len(out)]

    def fingerprint(self, names: Collection[str]) -> dict[str, str]:
        """Describe the contents of these tensors, so that ranks with sources of their own can compare them."""
        return {f"tensor {name!r}": f"checksum {checksum(self.read(name)):08x}" for name in names}

    def scan(self, share: int, shares: int) -> list[int]:
        """Do one of `shares` parts of the search for damage. Return what `confirm` needs of it."""
        return []

    def confirm(self, findings: Iterable[int]) -> None:
        """Finish the search for damage, given what `scan` returned for every share, in order."""

    def close(self) -> None:
        """Close the file."""
        self._latest = None

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.listed:
            raise KeyError(name)
        array = self.read(name)
        if self.listed[name].describes_optimizer:
            mark_array(array, self.listed[name])
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.listed

    def __iter__(self) -> Iterator[str]:
        return (marked_name(name, x) if x.describes_optimizer else name for name, x in self.listed.items())

    def __len__(self) -> int:
        return len(self.listed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class MappingSource(Source):
    """Arrays or torch tensors by name. Each is asked for once to list it, and again to read it."""

    def __init__(self, tensors: Mapping[str, Any], label: str = "the mapping") -> None:
        self._tensors, self.label = tensors, label
        self.listed = {name: listing_of(name, self.read(name)) for name in tensors}

    def read(self, name: str) -> np.ndarray:
        """Return the mapping's value as an array."""
        return tensor_in(self._tensors, name)


def listing_of(name: str, array: np.ndarray) -> Listed:
    """List one of a user's tensors. Optimizer state that was read from a file keeps its meaning."""
    listed, origin = Listed(role_by_name(name), Stored(array.shape, array.dtype)), origin_of(name, array)
    is_state = listed.role != "weight"
    return replace(listed, optimizer=origin.optimizer, scale=origin.scale) if origin and is_state else listed


def tensor_in(tensors: Mapping[str, Any], name: str) -> np.ndarray:
    """Return one of a user's tensors as an array."""
    if not isinstance(name, str):
        raise popart_exception(f"A tensor's name must be text, not {name!r}. For a PopXL tensor, use its `.id`.")
    if isinstance(value := tensors[name], Mapping):
        raise popart_exception(f"{name!r} is a mapping, not a tensor. Pass that mapping itself, or flatten it.")
    return as_array(value, f"the tensor {name!r}")
