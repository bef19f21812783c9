"""What poprun tells an instance. Without poprun there is one instance, with one replica."""

from __future__ import annotations

import warnings
from functools import cache

from ipusim.errors import popart_exception
from poprep.job.distribution import spreads
from poprep.job.instances import current_instance, runs_as_instances


def isPopdistEnvSet() -> bool:
    """Tell whether this process is an instance: poprun started it, or POPDIST_NUM_TOTAL_REPLICAS is set."""
    return runs_as_instances()


def isUniformReplicasPerInstance() -> bool:
    """Always true: replicas are only ever split evenly."""
    return True


def getInstanceIndex() -> int:
    """Return this instance's index, from 0. Under plain mpirun it is 0 on every rank, with a warning."""
    if spreads():
        _warn_of_spread()
    return current_instance().index


def getLocalInstanceIndex() -> int:
    """The instance's index among those on its host."""
    return current_instance().local_index


def getNumInstances() -> int:
    """Return the number of instances in the job."""
    return current_instance().count


def getNumLocalReplicas() -> int:
    """Return the number of replicas that this instance runs."""
    return current_instance().local_replicas


def getNumTotalReplicas() -> int:
    """Return the number of replicas on all instances together."""
    return current_instance().total_replicas


def getReplicaIndexOffset() -> int:
    """The global index of this instance's first replica."""
    return current_instance().replica_offset


def getNumIpusPerReplica() -> int:
    """Return poprun's `--ipus-per-replica`, which is 1 by default."""
    return current_instance().ipus_per_replica


def checkNumIpusPerReplica(expected: int, /) -> bool:
    """Tell whether the job gives each replica `expected` IPUs."""
    return expected == getNumIpusPerReplica()


def getDeviceId(ipusPerReplica: int = 0) -> int:
    """The id of a device that holds this instance's replicas. A non-zero `ipusPerReplica` must be poprun's."""
    from popart import DeviceManager

    if ipusPerReplica and runs_as_instances() and not checkNumIpusPerReplica(ipusPerReplica):
        raise popart_exception(
            f"The program needs {ipusPerReplica} IPUs per replica, but the job has {getNumIpusPerReplica()}. "
            f"Start it with `poprun --ipus-per-replica {ipusPerReplica}`."
        )
    ipus = getNumLocalReplicas() * (ipusPerReplica or getNumIpusPerReplica())
    devices = DeviceManager().enumerateDevices(numIpus=1 << (ipus - 1).bit_length())
    if not devices:
        raise popart_exception(
            f"This instance needs {ipus:,} IPUs, more than the largest simulated device has. Use more instances, "
            "or fewer replicas or IPUs per replica."
        )
    # Every instance has a system of its own, so ids may repeat once there are more instances than devices.
    return devices[current_instance().index % len(devices)].id


@cache
def _warn_of_spread() -> None:
    warnings.warn(
        "popdist.getInstanceIndex() is 0 on every rank, because plain mpirun spreads one instance over all ranks. "
        "Use poprep.rank() to tell ranks apart, or start the program with poprun to give each its own data.",
        stacklevel=3,
    )
