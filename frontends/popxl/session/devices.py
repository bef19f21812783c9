"""The device that a session asks for."""

from __future__ import annotations

import os

from ipusim.graph import Node
from ipusim.ops.across_ipus import AcrossIpus
from ipusim.ops.transfer import IpuCopy
from popart import DeviceConnectionType, DeviceInfo, DeviceManager, DeviceType, popart_exception
from popxl.ir import Ir
from popxl.session.source import nodes_of


def device_for(ir: Ir, description: str | DeviceInfo) -> DeviceInfo:
    """Check a given device, or make a detached one with this instance's IPUs, rounded up to a power of two."""
    per_replica = 1 + max(map(_highest_ipu, nodes_of(ir._core)), default=0)
    needed = per_replica * ir.instance_replication_factor
    if isinstance(description, DeviceInfo):
        if description.type is not DeviceType.Cpu and description.numIpus < needed:
            raise ValueError(
                f"The Ir needs {needed} IPUs ({ir.instance_replication_factor} replicas of {per_replica}), but the "
                f"device has {description.numIpus}. Acquire a larger one."
            )
        return description
    device = _create(description, 1 << (needed - 1).bit_length())
    device.detach()
    return device


def _create(description: str, ipus: int) -> DeviceInfo:
    manager = DeviceManager()
    if description == "cpu":
        return manager.createCpuDevice()
    if description == "ipu_model":
        return manager.createIpuModelDevice({"numIPUs": ipus})
    if description != "ipu_hw":
        try:
            return manager.createOfflineIpuFromSystemString(str(description), ipus)
        except popart_exception:
            raise ValueError(
                f"Incorrect device type provided: {description!r}. Use 'ipu_hw', 'ipu_model', 'cpu', a "
                "popart.DeviceInfo, or a system to compile for offline, such as 'ipu2' or 'IPU-POD16'."
            ) from None
    if system := os.environ.get("POPXL_OFFLINE_DEVICE", "").strip():
        return manager.createOfflineIpuFromSystemString(system, ipus)
    return manager.acquireAvailableDevice(ipus, connectionType=DeviceConnectionType.OnDemand)


def _highest_ipu(node: Node) -> int:
    if isinstance(node.op, IpuCopy):
        return max(node.op.source, node.op.destination)
    return max(node.op.ipus) if isinstance(node.op, AcrossIpus) else node.site.ipu or 0
