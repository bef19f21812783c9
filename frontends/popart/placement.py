"""From session options to a place in the MPI job."""

from __future__ import annotations

from popart.options import SessionOptions
from poprep.session import Distribution, distribute


def distribution_for(options: SessionOptions) -> Distribution:
    if not options.enableDistributedReplicatedGraphs:
        return distribute(options.getGlobalReplicationFactor())
    local = options.replicatedGraphCount if options.enableReplicatedGraphs else 1
    return distribute(options.globalReplicationFactor, local, options.globalReplicaOffset)
