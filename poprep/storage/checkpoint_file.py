"""The checkpoint format. Nothing here needs a session."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.state import Role
from poprep.storage.container import Container, FileName, Stored, dataset_path, writing
from poprep.storage.values import Decoder, Encoder
from poprep_collectives import Grouping

STATE_NAME = re.compile(r"(?P<prefix>(Accl\d?|Step)___|PreviousLossScaling_)(?P<weight>.*)", re.DOTALL)
"""How PopART names a weight's optimizer state."""


@dataclass(frozen=True)
class SavedTensor:
    name: str
    role: Role
    value: np.ndarray
    """In the host shape."""
    grouping: Grouping | None = None
    """None if it does not come from a session."""
    replicas: np.ndarray | None = None
    """Every replica's whole value, if the members of a group differ."""


@dataclass(frozen=True)
class Listed:
    """What the manifest says of a tensor."""

    role: Role
    stored: Stored
    grouping: Grouping | None
    per_replica: bool


class EncodedMetadata:
    """Making one checks the values, so that bad ones are refused before a save starts."""

    def __init__(self, metadata: Any) -> None:
        encoder = Encoder("metadata")
        self.json, self.arrays = encoder.encode(metadata), encoder.arrays


def write_checkpoint(
    path: FileName, tensors: Iterable[SavedTensor], metadata: EncodedMetadata, replicas: int | None = None
) -> None:
    """Each tensor is let go of before the next is asked for."""
    with writing(path, "checkpoint") as writer:
        variables: dict[str, Any] = {}
        groupings: dict[Grouping, int] = {}
        for tensor in tensors:
            writer.add(dataset_path("variables", tensor.name), tensor.value)
            if tensor.replicas is not None:
                writer.add(dataset_path("replicas", tensor.name), tensor.replicas)
            grouping = tensor.grouping and groupings.setdefault(tensor.grouping, len(groupings))
            variables[tensor.name] = {"role": tensor.role, "grouping": grouping}
            del tensor
        for dataset, array in metadata.arrays.items():
            writer.add(dataset, array)
        writer.contents = {
            "replicas": replicas,
            "groupings": [grouping.assignment for grouping in groupings],
            "variables": variables,
            "metadata": metadata.json,
        }


class CheckpointFile(Mapping[str, np.ndarray]):
    """A checkpoint's tensors by name. Each is read, and its checksum compared, when it is asked for."""

    def __init__(self, container: Container) -> None:
        self.container = container
        with container.parsing():
            manifest = container.manifest
            groupings = [Grouping(assignment) for assignment in manifest["groupings"]]
            self.replicas: int | None = manifest["replicas"]
            """The replica count of the session that was saved, if one was."""
            self.listed = {
                name: Listed(
                    entry["role"],
                    container.datasets[dataset_path("variables", name)],
                    None if entry["grouping"] is None else groupings[entry["grouping"]],
                    dataset_path("replicas", name) in container.datasets,
                )
                for name, entry in manifest["variables"].items()
            }

    @property
    def metadata(self) -> Any:
        with self.container.parsing():
            return Decoder(self.container.read).decode(self.container.manifest["metadata"])

    def per_replica(self, name: str) -> np.ndarray | None:
        """Every replica's value, or None if the members of each group were equal."""
        return self.container.read(dataset_path("replicas", name)) if self.listed[name].per_replica else None

    def close(self) -> None:
        self.container.close()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.listed:
            raise KeyError(name)
        return self.container.read(dataset_path("variables", name))

    def __contains__(self, name: object) -> bool:
        return name in self.listed

    def __iter__(self) -> Iterator[str]:
        return iter(self.listed)

    def __len__(self) -> int:
        return len(self.listed)

    def __enter__(self) -> CheckpointFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<checkpoint '{self.container.path}' of {len(self)} tensors>"


def read_checkpoint(path: FileName) -> CheckpointFile:
    """Return a mapping from name to array that reads each one on demand. It needs no session and no MPI."""
    return CheckpointFile(Container(path, "checkpoint"))
