"""The PopDist environment: which replicas this process owns when it is one of several instances."""

from __future__ import annotations

import os
from dataclasses import dataclass

from collectives.launcher import current_launch
from ipusim.errors import popart_exception


@dataclass(frozen=True)
class Instance:
    total_replicas: int = 1
    local_replicas: int = 1
    replica_offset: int = 0
    ipus_per_replica: int = 1
    local_index: int = 0

    @property
    def count(self) -> int:
        return self.total_replicas // self.local_replicas

    @property
    def index(self) -> int:
        return self.replica_offset // self.local_replicas


def runs_as_instances() -> bool:
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def current_instance() -> Instance:
    """Read poprun's variables. Under a plain launcher only the total is needed: the rest follows from the rank."""
    if not runs_as_instances():
        return Instance(ipus_per_replica=_number("POPDIST_NUM_IPUS_PER_REPLICA", 1, least=1))
    launch = current_launch()
    total = _number("POPDIST_NUM_TOTAL_REPLICAS", 1, least=1)
    if "POPDIST_NUM_LOCAL_REPLICAS" not in os.environ and total % launch.size:
        raise popart_exception(
            f"POPDIST_NUM_TOTAL_REPLICAS is {total}, which {launch.size} ranks cannot share evenly. "
            "Launch a number of ranks that divides it."
        )
    local = _number("POPDIST_NUM_LOCAL_REPLICAS", total // launch.size, least=1)
    return Instance(
        total,
        local,
        _number("POPDIST_REPLICA_INDEX_OFFSET", launch.rank * local),
        _number("POPDIST_NUM_IPUS_PER_REPLICA", 1, least=1),
        _number("POPDIST_LOCAL_INSTANCE_INDEX", launch.local_rank),
    )


def _number(variable: str, default: int, least: int = 0) -> int:
    text = os.environ.get(variable, str(default)).strip()
    if not text.isdecimal() or int(text) < least:
        raise popart_exception(f"{variable} is {text!r}. Set it to a whole number, at least {least}.")
    return int(text)
