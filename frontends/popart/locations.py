"""Where tensors rest between uses, and whether the replicas share them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from popart._internal.records import Record
from popart.commgroup import CommGroup
from popart.enums import ReplicatedTensorSharding, TensorStorage, TileSet


@dataclass(slots=True, init=False)
class TensorLocation(Record):
    """Where a tensor rests between uses, and whether it is sharded over the replicas of `shardingDomain`.

    The arguments are the fields in order, and the two tile sets may be left out. A location changes a session's
    reports, not its results.
    """

    storage: TensorStorage
    loadTileSet: TileSet
    storageTileSet: TileSet
    replicatedTensorSharding: ReplicatedTensorSharding
    shardingDomain: CommGroup

    def __init__(self, storage: TensorStorage = TensorStorage.OnChip, *args: Any, **kwargs: Any) -> None:
        """The first argument after `storage` decides whether tile sets are given."""
        self.storage, self.loadTileSet, self.storageTileSet = storage, TileSet.Compute, TileSet.Compute
        self.replicatedTensorSharding, self.shardingDomain = ReplicatedTensorSharding.Off, CommGroup()
        names = ["replicatedTensorSharding", "shardingDomain"]
        if args and isinstance(args[0], TileSet):
            names = ["loadTileSet", "storageTileSet", *names]
        if len(args) > len(names):
            raise TypeError(f"After the storage, TensorLocation takes {', '.join(names)}, but was given {args}.")
        for name, value in (*zip(names, args), *kwargs.items()):
            setattr(self, name, value)


@dataclass(slots=True, init=False)
class TensorLocationSettings(Record):
    """The location of one kind of tensor, such as weights. Tensors below the two sizes stay on chip and whole."""

    location: TensorLocation
    minElementsForOffChip: int
    minElementsForReplicatedTensorSharding: int

    def __init__(
        self,
        location: TensorLocation | TensorStorage | None = None,
        minElementsForOffChip: int = 2,
        minElementsForReplicatedTensorSharding: int = 8192,
        *,
        storage: TensorStorage = TensorStorage.OnChip,
    ) -> None:
        self.location = location if isinstance(location, TensorLocation) else TensorLocation(location or storage)
        self.minElementsForOffChip = minElementsForOffChip
        self.minElementsForReplicatedTensorSharding = minElementsForReplicatedTensorSharding
