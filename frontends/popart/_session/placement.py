"""From session options to a place in the MPI job and on the device."""

from __future__ import annotations

from ipusim.errors import popart_exception
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.options import SessionOptions
from poprep.session import Distribution, distribute


def distribution_for(options: SessionOptions) -> Distribution:
    if not options.enableDistributedReplicatedGraphs:
        return distribute(options.getGlobalReplicationFactor())
    return distribute(options.globalReplicationFactor, options._local_replicas, options.globalReplicaOffset)


def ipus_per_replica(options: SessionOptions, device: DeviceInfo) -> int:
    replicas = options._local_replicas
    if device.type is DeviceType.Cpu:  # It stands for any number of replicas.
        return 1
    if device.numIpus < replicas:
        raise popart_exception(
            f"The device has {device.numIpus} IPUs, too few for {replicas} replicas. Acquire one with at least "
            f"{1 << (replicas - 1).bit_length()}."
        )
    return device.numIpus // replicas
