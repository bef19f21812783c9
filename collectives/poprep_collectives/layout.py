"""Which rank owns which replicas."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from poprep_collectives.errors import CollectiveError

if TYPE_CHECKING:
    from poprep_collectives.grouping import Grouping

MAX_REPLICAS = 65_536


def divisors(number: int) -> list[int]:
    """Return the divisors of `number` in ascending order."""
    return [d for d in range(1, number + 1) if number % d == 0]


@dataclass(frozen=True)
class Layout:
    """`replicas` cut into equal contiguous ranges, one per rank, as seen from `rank`."""

    replicas: int
    ranks: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        if self.replicas % self.ranks:
            raise CollectiveError(
                f"Cannot spread {self.replicas} replicas evenly over {self.ranks} MPI ranks. Launch a number of ranks "
                f"that divides {self.replicas} ({', '.join(map(str, divisors(self.replicas)))}), or change the "
                "replication factor."
            )

    @property
    def per_rank(self) -> int:
        """The number of replicas on each rank."""
        return self.replicas // self.ranks

    @property
    def owned(self) -> range:
        """This rank's replicas."""
        return range(self.rank * self.per_rank, (self.rank + 1) * self.per_rank)

    @lru_cache(maxsize=256)  # noqa: B019 (A layout is three integers: keeping one alive costs nothing.)
    def keeps_local(self, grouping: Grouping) -> bool:
        """Tell whether every group, on every rank, lies within one rank."""
        first, last = grouping.members[:, 0], grouping.members[:, -1]
        return self.ranks == 1 or bool((first // self.per_rank == last // self.per_rank).all())

    def holders(self, grouping: Grouping, group: int) -> dict[int, range]:
        """Map each rank that owns members of `group` to their positions within the group."""
        spans: dict[int, range] = {}
        for index, rank in enumerate((grouping.members[group] // self.per_rank).tolist()):
            spans[rank] = range(spans[rank].start if rank in spans else index, index + 1)
        return spans
