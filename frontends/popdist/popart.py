"""PopDist's settings for PopART sessions."""

from __future__ import annotations

from popart import DeviceConnectionType, DeviceInfo, DeviceManager, SessionOptions
from popdist.environment import getDeviceId
from poprep.job.instances import current_instance


def configureSessionOptions(opts: SessionOptions, /) -> None:
    """Set the replication options in `opts` to this instance's share of the job."""
    instance = current_instance()
    opts.enableReplicatedGraphs = instance.local_replicas > 1
    opts.replicatedGraphCount = instance.local_replicas
    opts.enableDistributedReplicatedGraphs = instance.count > 1
    opts.globalReplicationFactor = instance.total_replicas
    opts.globalReplicaOffset = instance.replica_offset


def getDevice(
    ipusPerReplica: int | None = None, connectionType: DeviceConnectionType = DeviceConnectionType.Always
) -> DeviceInfo:
    """Acquire the device for this instance's replicas."""
    return DeviceManager().acquireDeviceById(getDeviceId(ipusPerReplica or 0), connectionType=connectionType)
