"""PopDist: this process's place among the instances that `poprun` started."""

from __future__ import annotations

from poprep.session.instances import current_instance, runs_as_instances


def isPopdistEnvSet() -> bool:
    return runs_as_instances()


def getInstanceIndex() -> int:
    return current_instance().index


def getNumInstances() -> int:
    return current_instance().count


def getNumLocalReplicas() -> int:
    return current_instance().local_replicas


def getNumTotalReplicas() -> int:
    return current_instance().total_replicas


def getReplicaIndexOffset() -> int:
    return current_instance().replica_offset
