"""Settings of a model's inputs and variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ipusim.types import TensorType, check
from popart.commgroup import CommGroup
from popart.enums import CommGroupType, ExchangeStrategy, ReplicatedStreamMode, TileSet, VariableRetrievalMode
from popart.replica_grouping import ReplicaGrouping
from popart.tensorinfo import TensorInfo
from poprep.compiler.groups import GROUP_KINDS, GroupRule


class InputShapeInfo:
    """Types for a model's inputs, which replace those that the model declares."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, tensorInfo: TensorInfo, /) -> None:
        """Set the type and shape of an input, for one micro-batch on one replica."""
        if not isinstance(tensorInfo, TensorInfo):
            raise TypeError(f"InputShapeInfo.add takes a name and a TensorInfo, not {tensorInfo!r}.")
        self._infos[tensorId] = tensorInfo

    def get(self, tensorId: str, /) -> TensorInfo:
        """Return what was added for an input. Raise popart_exception if nothing was."""
        check(self.has(tensorId), f"No info for tensor '{tensorId}' in InputShapeInfo, which has {list(self._infos)}.")
        return self._infos[tensorId]

    def has(self, tensorId: str, /) -> bool:
        """Tell whether the input has been added."""
        return tensorId in self._infos

    def _types(self) -> dict[str, TensorType]:
        return {name: info._type for name, info in self._infos.items()}


class InputSettings:
    """How an input is streamed: `InputSettings(tileSet, exchangeStrategy)` or `InputSettings(replicatedStreamMode)`.

    `ReplicatedStreamMode.Broadcast` gives all replicas the same data. The other settings are only recorded.
    """

    def __init__(
        self,
        tileSet: TileSet | ReplicatedStreamMode = TileSet.Compute,
        exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime,
        relicatedStreamMode: ReplicatedStreamMode = ReplicatedStreamMode.Replicate,  # PopART spells it so.
    ) -> None:
        if isinstance(tileSet, ReplicatedStreamMode):
            relicatedStreamMode = tileSet
            tileSet = TileSet.Compute
        self._tile_set = TileSet(tileSet)
        self._strategy = ExchangeStrategy(exchangeStrategy)
        self._mode = ReplicatedStreamMode(relicatedStreamMode)

    def tileSet(self) -> TileSet:
        """Return the tiles that would receive the input."""
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        """Return when a device would load the input."""
        return self._strategy

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        """Return whether the replicas get the same data or each its own."""
        return self._mode


class VariableSettings:
    """Which replicas share a variable's value, and which of them the host reads.

    Takes a CommGroup or `stride, groupSize`, and then a VariableRetrievalMode. Either part may be left out.
    """

    def __init__(
        self,
        *arguments: Any,
        sharedVariableDomain_: CommGroup | None = None,
        retrievalMode_: VariableRetrievalMode = VariableRetrievalMode.OnePerGroup,
        stride: int | None = None,
        groupSize: int | None = None,
        mode: VariableRetrievalMode | None = None,
    ) -> None:
        rest = list(arguments)
        if rest and isinstance(rest[-1], VariableRetrievalMode):
            mode = rest.pop()
        if len(rest) == 1 and isinstance(rest[0], CommGroup):
            sharedVariableDomain_ = rest.pop()
        strided = [*rest, *(number for number in (stride, groupSize) if number is not None)]
        if len(strided) not in (0, 2):
            raise TypeError(f"VariableSettings takes a CommGroup, or a stride and a group size, not {strided}.")
        self._strided = (int(strided[0]), int(strided[1])) if strided else None
        self._domain = CommGroup() if sharedVariableDomain_ is None else sharedVariableDomain_
        self._mode = VariableRetrievalMode(retrievalMode_ if mode is None else mode)

    def verify(self) -> None:
        """Raise popart_exception if no session could use these settings."""
        sharing = self._sharing()
        check(
            sharing.kind in ("All", "Ungrouped") or min(sharing.size, sharing.stride) > 0,
            f"Bad ReplicaGroupSize ({sharing.size}) for domain {sharing.kind}: the size and stride must be positive.",
        )
        check(
            self._mode is not VariableRetrievalMode.AllReduceReplicas,
            "VariableRetrievalMode.AllReduceReplicas is not supported. Use AllReplicas, and reduce on the host.",
        )

    def isUsingCommGroup(self) -> bool:
        """Tell whether the groups were given as a CommGroup, rather than as a stride and a size."""
        return self._strided is None

    def getSharedVariableDomain(self) -> CommGroup:
        """Return the CommGroup. Raise popart_exception if a stride and a size were given instead."""
        check(self.isUsingCommGroup(), "These VariableSettings have a stride and a group size, not a CommGroup.")
        return self._domain

    def getCommGroupType(self) -> CommGroupType:
        """Return the type of `getSharedVariableDomain()`."""
        return self.getSharedVariableDomain().type

    def getRetrievalMode(self) -> VariableRetrievalMode:
        """Return whether the host reads one replica of each group, or all of them."""
        return self._mode

    def getStride(self) -> int:
        """Return the distance between a group's members. Raise popart_exception if a CommGroup was given instead."""
        check(self._strided, "These VariableSettings have a CommGroup, whose stride depends on the number of replicas.")
        return self._sharing().stride

    def getGroupSize(self) -> int:
        """Return the group size as it was given. It is 0 for a CommGroup of all replicas."""
        return self._sharing().size

    def getRealGroupSize(self, replicaCount: int, /) -> int:
        """Return the number of replicas in each group, when there are `replicaCount` in all."""
        return self._sharing().grouping(replicaCount).size

    def getGroupCount(self, replicaCount: int, /) -> int:
        """Return the number of groups that `replicaCount` replicas form."""
        return self._sharing().grouping(replicaCount).count

    def getGroupRepresentative(self, group: int) -> int:
        """Return the lowest replica of a group, which is the one that the host reads."""
        sharing = self._sharing()
        if sharing.kind == "Consecutive":
            return group // sharing.stride * sharing.stride * sharing.size + group % sharing.stride
        return 0 if sharing.kind == "All" else group

    def getReplicaGrouping(self, replicaCount: int, /) -> ReplicaGrouping:
        """Return the groups that `replicaCount` replicas form, as a ReplicaGrouping."""
        grouping = self._sharing().grouping(replicaCount)
        return ReplicaGrouping(replicaCount, grouping.stride or 1, grouping.size)

    def groups(self, replicaCount: int, /) -> list[list[int]]:
        """Return a list of the members of each group."""
        return self._sharing().grouping(replicaCount).members.tolist()

    def numReplicasReturningVariable(self, replicaCount: int, /) -> int:
        """Return how many values the host gets when it reads the variable."""
        return replicaCount if self._sharing().all_replicas else self.getGroupCount(replicaCount)

    def shapeOnHost(self, shape: Sequence[int], replicaCount: int, /) -> list[int]:
        """Return the shape of the initial value: `shape`, after an axis of groups if there are several."""
        count = self.getGroupCount(replicaCount)
        return [count, *shape] if count > 1 else list(shape)

    def shapeOnReplica(self, shape: Sequence[int], replicaCount: int, name: str, /) -> list[int]:
        """Undo `shapeOnHost`. `name` is the variable's, for the error if the first axis does not fit."""
        return list(self._sharing().shape_on_replica(shape, replicaCount, name))

    def _sharing(self) -> GroupRule:
        all_replicas = self._mode is VariableRetrievalMode.AllReplicas
        if self._strided:
            return GroupRule("Consecutive", self._strided[1], self._strided[0], all_replicas)
        return GroupRule(GROUP_KINDS[self._domain.type.value], self._domain.replicaGroupSize, 1, all_replicas)
