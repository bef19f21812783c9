"""The checkpoint format. Nothing here needs a session."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from poprep.checkpoints import background
from poprep.checkpoints.extras import GROUP, Extras
from poprep.checkpoints.metadata import EncodedMetadata, MetadataDecoder
from poprep.checkpoints.source import Listed, Source, tied_names
from poprep.files.atomic import FileName
from poprep.files.container import Container, Stored, Writer, dataset_path, piece_length, writing
from poprep.files.container.writer import Stretch
from poprep.files.dtypes import is_finite
from poprep_collectives import Grouping


class CheckpointWriter:
    """A checkpoint that is being written. Each tensor is declared, and then filled in pieces, in any order."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self.partial_file = writer, writer.partial_file
        self.listed: dict[str, Listed] = {}
        self.has_frozen_weights = False
        self.facts: dict[str, Any] = {}
        """The manifest's optional keys, such as `run`. Those whose value is None are left out."""
        self.non_finite: set[str] = set()
        """The tensors so far that have a NaN or an infinity. Frozen ones do not count: masks often have infinities."""

    def declare(self, name: str, listed: Listed) -> None:
        """Make room for a tensor. Further names of a tied one need none, and go straight into `listed`."""
        self.listed[name], stored = listed, listed.stored
        self._writer.reserve(_dataset(name), stored.shape, stored.dtype)
        if listed.per_replica and (grouping := listed.grouping):
            whole = stored.shape[1:] if grouping.count > 1 else stored.shape
            self._writer.reserve(_dataset(name, True), (grouping.replicas, *whole), stored.dtype)

    def add_extras(self, extras: Extras) -> None:
        """Write the states of the run's other objects."""
        for dataset, read in extras.arrays.items():
            self._writer.add(dataset, read())
        self.facts |= extras.listing()

    def write(self, name: str, start: int, piece: np.ndarray, per_replica: bool = False) -> None:
        """Write from the flat index `start` of a tensor, or of all replicas' values of it. Any thread may do so."""
        self._writer.reserved[_dataset(name, per_replica)].write(start, piece)
        if not (self.listed[name].frozen or is_finite(piece)):
            self.non_finite.add(name)

    def offsets(self) -> dict[str, list[int]]:
        """Return where each tensor begins in `partial_file` and, if it has them, where its replicas' values do."""
        reserved = self._writer.reserved
        return {
            name: [reserved[_dataset(name, each)].stored.offset for each in (False, True)[: 1 + listed.per_replica]]
            for name, listed in self.listed.items()
            if _dataset(name) in reserved
        }

    def record(self, name: str, per_replica: bool, stretch: Stretch, was_finite: bool) -> None:
        """Enter a piece that another process has written."""
        self._writer.reserved[_dataset(name, per_replica)].written.append(stretch)
        if not (self.listed[name].frozen or was_finite):
            self.non_finite.add(name)

    def add(self, name: str, listed: Listed, value: np.ndarray, replicas: np.ndarray | None = None) -> None:
        """Declare and write a whole tensor. `replicas` has every replica's value, if the members of a group differ."""
        self.declare(name, listed)
        step = piece_length(value.dtype)
        for per_replica, array in ((False, value), (True, replicas)):
            flat = np.ravel(() if array is None else array)
            for start in range(0, flat.size, step):
                self.write(name, start, flat[start : start + step], per_replica)


@contextmanager
def writing_checkpoint(path: FileName, metadata: EncodedMetadata, replicas: int | None) -> Iterator[CheckpointWriter]:
    """Open a checkpoint to write, and write the metadata. The file appears, whole, when the block ends."""
    with writing(path, "checkpoint") as writer:
        for dataset, array in metadata.arrays.items():
            writer.add(dataset, array)
        checkpoint = CheckpointWriter(writer)
        yield checkpoint
        writer.contents = encoded_listing(checkpoint.listed, replicas) | {
            "has_frozen_weights": checkpoint.has_frozen_weights,
            "non_finite": sorted(checkpoint.non_finite),
            "metadata": metadata.json,
        }
        writer.contents |= {key: value for key, value in checkpoint.facts.items() if value is not None}


def encoded_listing(listed: dict[str, Listed], replicas: int | None) -> dict[str, Any]:
    """Return the manifest's keys that say what each tensor was in its session."""
    groupings: dict[Grouping, int] = {}
    variables = {
        name: {"role": x.role, "grouping": x.grouping and groupings.setdefault(x.grouping, len(groupings))}
        | ({"optimizer": x.optimizer} if x.optimizer else {})
        | ({} if x.scale is None else {"scale": x.scale})
        | ({"frozen": True} if x.frozen else {})
        | ({"entry": x.entry} if x.entry else {})
        | ({"tied": others} if others else {})
        for name, others in tied_names(listed).items()
        for x in [listed[name]]
    }
    return {"replicas": replicas, "groupings": [x.assignment for x in groupings], "variables": variables}


def decoded_listing(
    manifest: dict[str, Any], stored: dict[str, Stored], per_replica: Collection[str] = ()
) -> dict[str, Listed]:
    """Undo `encoded_listing`, for the tensors in `stored`."""
    groupings = [Grouping(assignment) for assignment in manifest["groupings"]]
    listed = {}
    for name, array in stored.items():
        entry = manifest["variables"][name]
        grouping = None if entry["grouping"] is None else groupings[entry["grouping"]]
        optimizer, frozen, scale = entry.get("optimizer"), entry.get("frozen", False), entry.get("scale")
        listed[name] = Listed(entry["role"], array, grouping, name in per_replica, optimizer, frozen, scale)
        if "entry" in entry:
            listed[name] = replace(listed[name], entry=tuple(entry["entry"]))
        if "tied" in entry:
            listed |= dict.fromkeys([name, *entry["tied"]], replace(listed[name], tie=name))
    return listed


class CheckpointFile(Source):
    """A checkpoint's tensors by name. Each is read, and its checksum compared, when it is asked for."""

    def __init__(self, container: Container) -> None:
        self.container, self.label, self.stamp = container, f"'{container.path}'", container.stamp
        with container.parsing():
            manifest = container.manifest
            stored = {name: container.datasets[_dataset(name)] for name in manifest["variables"]}
            per_replica = {name for name in stored if _dataset(name, True) in container.datasets}
            self.listed = decoded_listing(manifest, stored, per_replica)
            self.replicas = manifest["replicas"]
            self.has_frozen_weights = manifest.get("has_frozen_weights", False)
            self.has_whole_model = manifest.get("has_whole_model", self.replicas is None)
            self.only = manifest.get("only")
            self.run: int = manifest.get("run", 0)
            """In a manager's folder, the first step that this file's run saved. It tells the runs apart."""

    @property
    def metadata(self) -> Any:
        """What was given as `metadata` when the file was saved."""
        with self.container.parsing():
            return MetadataDecoder(self.container.read).decode(self.container.manifest["metadata"])

    @cached_property
    def extras(self) -> Extras:
        """What was given as `extras` when the file was saved."""
        container = self.container
        arrays = {path: partial(container.read, path) for path in container.datasets if path.startswith(f"{GROUP}/")}
        with container.parsing():
            return Extras(**container.manifest.get(GROUP, {}), arrays=dict(arrays))

    @property
    def non_finite(self) -> list[str]:
        """The tensors that have a NaN or an infinity, other than frozen ones."""
        if "non_finite" in self.container.manifest:
            return self.container.manifest["non_finite"]
        return [name for name in self.listed if not is_finite(self[name])]  # Version 1 has no such list.

    def read(self, name: str) -> np.ndarray:
        """Return a new array. If it fails its checksum, raise `DamagedFileError`."""
        return self.container.read(self._dataset(name))

    def per_replica(self, name: str) -> np.ndarray | None:
        """Return every replica's value, or None if the members of each group were equal."""
        return self.container.read(self._dataset(name, True)) if self.listed[name].per_replica else None

    def read_part(self, name: str, start: int, out: np.ndarray, per_replica: bool = False) -> None:
        """Read only the bytes that go into `out`. The whole file is verified first, unless it has been."""
        self.container.read_part(self._dataset(name, per_replica), start, out)

    def fingerprint(self, names: Collection[str]) -> dict[str, str]:
        """Give the manifest's checksum, which covers those of all tensors."""
        return {"the file's checksum": f"{self.container.crc32:08x}"}

    def scan(self, share: int, shares: int) -> list[int]:
        """Return the checksums of this share of the file."""
        return self.container.scan(share, shares)

    def confirm(self, findings: Iterable[int]) -> None:
        """Raise `DamagedFileError` unless the shares' checksums add up to the manifest's."""
        self.container.confirm(findings)

    def close(self) -> None:
        """Close the file."""
        self.container.close()

    def _dataset(self, name: str, per_replica: bool = False) -> str:
        return _dataset(self.listed[name].tie or name, per_replica)

    def __repr__(self) -> str:
        return f"<checkpoint {self.label} of {len(self)} tensors>"


def open_checkpoint(path: FileName) -> CheckpointFile:
    """Open a file in poprep's own format."""
    background.join()  # The file may be the one that is being written.
    return CheckpointFile(Container(path, "checkpoint"))


def _dataset(name: str, per_replica: bool = False) -> str:
    return dataset_path("replicas" if per_replica else "variables", name)
