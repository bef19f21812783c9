"""Which IPUs a replica has, and which rank drives them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ipusim.devices.chips import Link
from ipusim.devices.systems import System, UnsuitableSystem
from poprep_collectives import Grouping


def replica_stride(ipus: int) -> int:
    """Devices come in powers of two, so a replica that uses 3 IPUs occupies 4."""
    return 1 << (ipus - 1).bit_length()


@dataclass(frozen=True)
class Placement:
    """Replicas take consecutive IPUs, and ranks take consecutive replicas."""

    system: System
    replicas: int
    ipus_per_replica: int
    ranks: int = 1

    def __post_init__(self) -> None:
        if self.occupied > self.system.ipus:
            raise UnsuitableSystem(
                f"The job needs {self.occupied} IPUs ({self.replicas} replicas of {self.stride}), but "
                f"{self.system.name} has {self.system.ipus}. Choose a larger system, such as "
                f"bow-pod{replica_stride(self.occupied)}, or name none to get one that fits."
            )

    @property
    def stride(self) -> int:
        """The IPUs that each replica occupies."""
        return replica_stride(self.ipus_per_replica)

    @property
    def occupied(self) -> int:
        """The IPUs that all replicas occupy."""
        return self.replicas * self.stride

    def rank_of(self, ipu: int) -> int:
        """Return the rank that drives one of the system's IPUs."""
        return ipu // self.stride // (self.replicas // self.ranks)

    def link(self, first: int, second: int) -> Link:
        """The slowest link between two of the system's IPUs."""
        return "ipu-link" if first // self.system.domain_ipus == second // self.system.domain_ipus else "gw-link"

    def domains_spanned(self, grouping: Grouping) -> int:
        """The most link domains that any one group reaches into."""
        domains = grouping.members * self.stride // self.system.domain_ipus
        return 1 + int(np.count_nonzero(np.diff(domains), axis=1).max())
