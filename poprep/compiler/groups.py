"""Groups of replicas as a model states them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from ipusim.errors import popart_exception
from ipusim.types import Shape, check
from poprep_collectives import Grouping
from poprep_collectives.errors import GroupingError

GroupKind = Literal["All", "Consecutive", "Orthogonal", "Ungrouped"]
GROUP_KINDS: tuple[GroupKind, ...] = ("All", "Consecutive", "Orthogonal", "Ungrouped")


@dataclass(frozen=True)
class GroupRule:
    """How replicas are grouped, stated before the number of replicas is known. `stride` is for Consecutive only."""

    kind: GroupKind = "All"
    size: int = 0
    stride: int = 1
    all_replicas: bool = False

    def grouping(self, replicas: int) -> Grouping:
        size = {"All": replicas, "Ungrouped": 1}.get(self.kind, self.size)
        stride = replicas // size if self.kind == "Orthogonal" and 0 < size <= replicas else self.stride
        try:
            return Grouping.strided(replicas, stride, size)
        except GroupingError as error:
            raise popart_exception(f"{self.kind} groups of {size} do not fit {replicas} replicas. {error}") from None

    def shape_on_replica(self, host_shape: Sequence[int], replicas: int, name: str) -> Shape:
        count = self.grouping(replicas).count
        check(
            count == 1 or tuple(host_shape[:1]) == (count,),
            f"Return mismatch with possibly appended outer dimension: '{name}' has {count} groups of replicas, so its "
            f"first axis must have that length, but its shape is {list(host_shape)}.",
        )
        return tuple(host_shape[1:] if count > 1 else host_shape)

    def dumps(self) -> str:
        return json.dumps(asdict(self))
