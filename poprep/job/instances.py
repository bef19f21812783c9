"""The PopDist environment: which replicas this process owns when it is one of several instances."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ipusim.errors import popart_exception
from poprep_collectives import settings
from poprep_collectives.launcher import current_launch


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
    return settings.TOTAL_REPLICAS.is_set


def current_instance() -> Instance:
    """Read poprun's variables. Under a plain launcher only the total is needed: the rest follows from the rank."""
    if not runs_as_instances():
        return Instance(ipus_per_replica=_number(settings.IPUS_PER_REPLICA, 1, least=1))
    launch = current_launch()
    total = _number(settings.TOTAL_REPLICAS, 1, least=1)
    if not settings.LOCAL_REPLICAS.is_set and total % launch.size:
        raise popart_exception(
            f"POPDIST_NUM_TOTAL_REPLICAS is {total}, which {launch.size} ranks cannot share evenly. "
            "Launch a number of ranks that divides it."
        )
    local = _number(settings.LOCAL_REPLICAS, total // launch.size, least=1)
    offset = _number(settings.REPLICA_OFFSET, launch.rank * local)
    if total % local or offset % local or offset >= total:
        raise popart_exception(
            f"The POPDIST_ variables give this instance {local} replicas from replica {offset}, which is not one of "
            f"the equal parts of {total}. Set only POPDIST_NUM_TOTAL_REPLICAS, or start the program with poprun."
        )
    return Instance(
        total,
        local,
        offset,
        _number(settings.IPUS_PER_REPLICA, 1, least=1),
        _number(settings.LOCAL_INSTANCE, launch.local_rank),
    )


def export_instance() -> None:
    """Set the variables that poprun would have. Workers need them once the launcher's own have been dropped."""
    if runs_as_instances() and current_launch().size > 1:
        instance = current_instance()
        os.environ[settings.LOCAL_REPLICAS.name] = str(instance.local_replicas)
        os.environ[settings.REPLICA_OFFSET.name] = str(instance.replica_offset)
        os.environ[settings.LOCAL_INSTANCE.name] = str(instance.local_index)


def _number(setting: settings.Setting, default: int, least: int = 0) -> int:
    return setting.number(popart_exception, least) if setting.is_set else default
