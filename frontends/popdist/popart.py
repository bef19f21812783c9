"""PopDist's settings for PopART sessions."""

from __future__ import annotations

from popart import SessionOptions
from poprep.session.instances import current_instance


def configureSessionOptions(opts: SessionOptions, /) -> None:
    instance = current_instance()
    opts.enableReplicatedGraphs = instance.local_replicas > 1
    opts.replicatedGraphCount = instance.local_replicas
    opts.enableDistributedReplicatedGraphs = instance.count > 1
    opts.globalReplicationFactor = instance.total_replicas
    opts.globalReplicaOffset = instance.replica_offset
