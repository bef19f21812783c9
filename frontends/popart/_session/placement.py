"""From session options to a place in the MPI job and on the device."""

from __future__ import annotations

from ipusim.errors import popart_exception
from ipusim.ops.transfer import IpuCopy
from ipusim.program import Program
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.options import SessionOptions
from poprep.session import Distribution, distribute


def distribution_for(options: SessionOptions) -> Distribution:
    """Return this process's share of the replicas."""
    if not options.enableDistributedReplicatedGraphs:
        return distribute(options.getGlobalReplicationFactor())
    return distribute(options.globalReplicationFactor, options._local_replicas, options.globalReplicaOffset)


def ipus_per_replica(options: SessionOptions, device: DeviceInfo) -> int:
    """Return how many IPUs each replica may use. It is 1 even on a device that `check_device_size` will refuse."""
    return max(device.numIpus // options._local_replicas, 1)


def check_device_size(program: Program, options: SessionOptions, device: DeviceInfo) -> None:
    """Refuse a device with too few IPUs. PopART finds that out only when it prepares the device."""
    replicas, ipus = options._local_replicas, ipus_per_replica(options, device)
    if device.numIpus < replicas and device.type is not DeviceType.Cpu:  # A CPU stands for any number of replicas.
        raise popart_exception(
            f"The device has {device.numIpus} IPUs, too few for {replicas} replicas. Acquire one with at least "
            f"{1 << (replicas - 1).bit_length()}."
        )
    if outside := [x for entry in program.entries.values() for x in entry.region.walk() if (x.site.ipu or 0) >= ipus]:
        # Transfers only follow the op that the user placed.
        op = max(outside, key=lambda x: (x.site.ipu, bool(x.inputs) and not isinstance(x.op, IpuCopy)))
        inputs, outputs = (", ".join(slot.name for slot in slots) for slots in (op.inputs, op.outputs))
        raise popart_exception(
            f"Op({op.site.name or op.op.name}, inputs=[{inputs}], outputs=[{outputs}]) has been assigned to an invalid "
            f"virtual graph {op.site.ipu}: each replica has {ipus} IPUs, numbered from 0. Ask for a device with "
            f"{(op.site.ipu or 0) + 1} IPUs for each replica."
        )
