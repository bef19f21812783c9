"""Choosing the simulated device of an executor."""

from __future__ import annotations

import gc

import popart
from poprep_collectives.settings import POPTORCH_IPU_MODEL, POPTORCH_IPU_MODEL_VERSION, POPTORCH_SMALL_IPU_MODEL
from poptorch.enums import ConnectionType
from poptorch.options import Options
from poptorch.poptorch_core import Error

_MOST_IPUS = 64
"""What one process can reserve."""
_VERSIONS = {"ipu1": 1, "ipu2": 2, "ipu21": 21}


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Tell whether a process can reserve this many simulated IPUs. It cannot if POPTORCH_IPU_MODEL is 1."""
    return not _environment_wants_model() and num_ipus <= _MOST_IPUS


def ipuHardwareVersion() -> int:
    """Return the version of the simulated IPUs, or 0 if POPTORCH_IPU_MODEL is 1."""
    return _VERSIONS[popart.DeviceManager().enumerateDevices()[0].ipuVersion] if ipuHardwareIsAvailable() else 0


def device_for(options: Options, used: int) -> popart.DeviceInfo:
    """Return a device for replicas that use this many IPUs each. Hardware is attached later."""
    manager, given = popart.DeviceManager(), options.toDict()
    ipus = max(used, options._ipus_per_replica) * options.replication_factor
    is_offline = options.connection_type == ConnectionType.Never
    if given.get("use_model", _environment_wants_model()) and not is_offline:
        version = POPTORCH_IPU_MODEL_VERSION.text
        return manager.createIpuModelDevice({"numIPUs": ipus, "ipuVersion": version})
    ipus = _reserved(ipus, options)
    if is_offline:
        return manager.createOfflineIPUDevice({"numIPUs": ipus, "ipuVersion": f"ipu{given.get('ipu_version', 2)}"})
    on_demand = popart.DeviceConnectionType.OnDemand
    if "ipu_id" in given:
        return manager.acquireDeviceById(given["ipu_id"], connectionType=on_demand)
    return manager.acquireAvailableDevice(ipus, connectionType=on_demand)


def attach(device: popart.DeviceInfo, options: Options) -> popart.DeviceInfo:
    """Attach to the device, or else to a free one of its size unless the options name it. Return the one attached."""
    if not (attached := _try_attach(device, options)):
        gc.collect()  # An executor that nothing refers to holds its IPUs until it is collected.
    if not (attached := attached or _try_attach(device, options)):
        raise Error(
            f"Failed to acquire {device.numIpus} IPU(s): other executors hold them. Call detachFromDevice() or "
            "destroy() on one, or useIpuModel(True) on this one's Options."
        )
    return attached


def _try_attach(device: popart.DeviceInfo, options: Options) -> popart.DeviceInfo | None:
    if device.attach():
        return device
    others = () if options.exists("ipu_id") else popart.DeviceManager().enumerateDevices(numIpus=device.numIpus)
    return next((other for other in others if other.attach()), None)


def _reserved(ipus: int, options: Options) -> int:
    if ipus > _MOST_IPUS:
        raise Error(
            f"Too many IPUs requested ({ipus}). Experiments that need more than {_MOST_IPUS} IPUs require distributed "
            "execution: start several instances with poprun, or call useIpuModel(True), which has no limit."
        )
    rounded = 1 << (ipus - 1).bit_length()
    if rounded != ipus and not options.auto_round_num_ipus:
        raise Error(
            f"The model specifies the use of {ipus} IPUs, however PopTorch must reserve a minimum of {rounded} in "
            f"order to allow the model to run, because PopTorch must reserve a power of 2 or maximum of {_MOST_IPUS} "
            "IPUs per process. Please reconfigure your model to use a different number of IPUs or set "
            "poptorch.Options().autoRoundNumIPUs(True)."
        )
    return rounded


def _environment_wants_model() -> bool:
    return "1" in (POPTORCH_IPU_MODEL.text, POPTORCH_SMALL_IPU_MODEL.text)
