"""Which host runs which instances, and which replicas each of those owns."""

from __future__ import annotations

from dataclasses import dataclass

from poprep_collectives.layout import MAX_REPLICAS, divisors
from poprep_launch.errors import LaunchError


@dataclass(frozen=True)
class Topology:
    """The size of a job. It raises LaunchError unless everything divides evenly."""

    replicas: int
    instances: int
    ipus_per_replica: int = 1
    link_domains: int = 1
    hosts: tuple[str, ...] = ()
    """Empty if the launcher chooses: this host, or those of a Slurm allocation."""

    def __post_init__(self) -> None:
        if self.replicas > MAX_REPLICAS:
            raise LaunchError(f"--num-replicas is {self.replicas:,}, but poprep simulates at most {MAX_REPLICAS:,}.")
        _check_split(self.replicas, "replicas", self.instances, "instances")
        _check_split(self.instances, "instances", len(self.hosts) or 1, "hosts")
        _check_split(self.ipus, "IPUs", self.link_domains, "IPU-Link domains")

    @property
    def ipus(self) -> int:
        """The IPUs of the whole job."""
        return self.replicas * self.ipus_per_replica

    @property
    def local_replicas(self) -> int:
        """The replicas of each instance."""
        return self.replicas // self.instances

    def table(self) -> str:
        """Return what --print-topology shows: a line for each instance."""
        rows = [("host", "instance", "replicas", "IPUs")]
        for index in range(self.instances):
            host = self.hosts[index * len(self.hosts) // self.instances] if self.hosts else "localhost"
            ipus = self.local_replicas * self.ipus_per_replica
            rows.append((host, str(index), _span(index, self.local_replicas), _span(index, ipus)))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _check_split(count: int, things: str, parts: int, holders: str) -> None:
    if count % parts:
        choices = ", ".join(map(str, divisors(count))) if count <= MAX_REPLICAS else f"a divisor of {count}"
        raise LaunchError(
            f"Cannot split {count} {things} evenly over {parts} {holders}: {count} = {parts} x {count // parts} + "
            f"{count % parts}. Use a multiple of {parts} {things}, or for the {holders} one of: {choices}."
        )


def _span(index: int, length: int) -> str:
    return f"{index * length}-{(index + 1) * length - 1}" if length > 1 else str(index)
