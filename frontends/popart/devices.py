"""Simulated devices, and the system of IPUs that hardware requests are served from.

The system belongs to this process. It is a Pod of 128 IPUs, whose single IPUs take the first ids, then the pairs, and
so on, followed by one device of each larger size. An IPU can be attached through one device at a time.
"""

from __future__ import annotations

import random
import time
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from ipusim.errors import popart_exception, poplar_exception
from popart.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern

_TILES = {"ipu1": 1216, "ipu2": 1472, "ipu21": 1472}
_MODEL_TILES = 4
_POD = 128
_SIZES = [1 << power for power in range(21)]
_SYSTEM = [
    range(first, first + size) for size in _SIZES for first in (range(0, _POD, size) if size <= _POD else [size])
]
"""The IPUs of each device, in order of id."""
_SYNC_PATTERNS = {pattern.name[0].lower() + pattern.name[1:]: pattern for pattern in SyncPattern}

_attached: WeakSet[DeviceInfo] = WeakSet()
_acquired: WeakSet[DeviceInfo] = WeakSet()


class DeviceInfo:
    """A device. It detaches when its `with` block ends, or when nothing refers to it any more."""

    def __init__(
        self,
        type: DeviceType,
        numIpus: int,
        tilesPerIPU: int,
        ipuVersion: str = "ipu2",
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        id: int = 0,
    ) -> None:
        self.type, self.id, self.connectionType = type, id, connectionType
        self.numIpus, self.ipuVersion = numIpus, ipuVersion
        self.tilesPerIPU = self.tilesPerIpu = tilesPerIPU
        self.numWorkerContexts = 1 if type is DeviceType.Cpu else 6
        self.version = "<offline-ipu>" if type is DeviceType.OfflineIpu else ipuVersion
        self._ipus = _SYSTEM[id] if type is DeviceType.Ipu else range(0)
        self._system = ipuVersion
        self._loaded: object = None  # Stands for the session whose program is on the device.

    @property
    def driverIds(self) -> list[int]:
        """The numbers of the device's IPUs in the simulated system."""
        return list(self._ipus) or [0]

    @property
    def isAttached(self) -> bool:
        """Whether the device holds its IPUs now."""
        return self in _attached

    def attach(self) -> bool:
        """Attach, unless another device holds one of these IPUs. Return whether it is attached."""
        if self.type is DeviceType.OfflineIpu:
            raise popart_exception("Cannot attach to offline device: it can only compile.")
        if not self._overlaps(_attached):
            _attached.add(self)
        return self.isAttached

    def tryAttachUntilTimeout(self) -> bool:
        """Like `attach`, but keep trying for the time given to `DeviceManager.setOnDemandAttachTimeout`."""
        deadline = time.monotonic() + DeviceManager._attach_timeout
        while not self.attach() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.isAttached

    def detach(self) -> None:
        """Release the IPUs. A session that uses the device attaches again when it next needs it."""
        _attached.discard(self)
        self._loaded = None

    def __enter__(self) -> DeviceInfo:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return (
            f"Device Id: {self.id}, Type: {self.type.name}, Version: {self.ipuVersion}, IPUs: {self.numIpus}, "
            f"Tiles per IPU: {self.tilesPerIPU}"
        )

    def _overlaps(self, devices: WeakSet[DeviceInfo]) -> bool:
        mine = self._ipus
        return any(max(mine.start, other._ipus.start) < min(mine.stop, other._ipus.stop) for other in devices)


class DeviceManager:
    """Hands out simulated devices. A session needs one with (IPUs for each replica) x (replicas) IPUs.

    All kinds compute the same values, except that CPU and model devices ignore stochastic rounding and floating-point
    checks. Sync patterns are accepted and have no effect.
    """

    _attach_timeout = 0.0

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """Set how many seconds any device waits for IPUs that another holds. The default is 0."""
        DeviceManager._attach_timeout = attachTimeout

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """Return the simulated system's devices of `numIpus` IPUs, without attaching to them."""
        tiles = tilesPerIPU or _TILES["ipu2"]
        if deviceType is not DeviceType.Ipu or tiles > _TILES["ipu2"]:
            return []
        return [
            DeviceInfo(deviceType, numIpus, tiles, "ipu2", connectionType, id)
            for id, ipus in enumerate(_SYSTEM)
            if len(ipus) == numIpus
        ]

    def tryAcquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo | None:
        """Like `acquireAvailableDevice`, but return None if no such device is free."""
        if numIpus < 1 or numIpus & (numIpus - 1):
            raise popart_exception(
                f"You have attempted to acquire {numIpus} IPUs. The number of IPUs requested must be a power of two"
            )
        devices = self.enumerateDevices(pattern, numIpus, DeviceType.Ipu, connectionType, tilesPerIpu)
        if selectionCriterion is DeviceSelectionCriterion.Random:
            random.SystemRandom().shuffle(devices)  # The program's own random sequence must not move.
        return _acquire(devices, connectionType)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        """Return a free device of `numIpus` IPUs, a power of two. Raise popart_exception if there is none.

        It is attached at once, or with `DeviceConnectionType.OnDemand` when a session first needs it.
        """
        device = self.tryAcquireAvailableDevice(numIpus, tilesPerIpu, pattern, connectionType, selectionCriterion)
        if device is None:
            raise popart_exception(f"Failed to acquire device with {numIpus} IPUs. {_availability()}")
        return device

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo | None:
        """Like `acquireDeviceById`, but return None if another device holds one of its IPUs."""
        if not 0 <= id < len(_SYSTEM):
            raise poplar_exception(f"No such device set id: '{id}'. The ids run from 0 to {len(_SYSTEM) - 1}.")
        device = DeviceInfo(DeviceType.Ipu, len(_SYSTEM[id]), _TILES["ipu2"], "ipu2", connectionType, id)
        return _acquire([device], connectionType)

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """Return the device with an id from `enumerateDevices`. Raise popart_exception if its IPUs are taken."""
        device = self.tryAcquireDeviceById(id, pattern, connectionType)
        if device is None:
            raise popart_exception(f"Failed to acquire device with id '{id}'. {_availability()}")
        return device

    def createCpuDevice(self) -> DeviceInfo:
        """Return a device that runs any number of replicas of one IPU each."""
        return _attach(DeviceInfo(DeviceType.Cpu, 1, 1, "cpu"))

    def createIpuModelDevice(self, options: Mapping[str, Any], /) -> DeviceInfo:
        """Return an IPU model. The keys are "numIPUs" (1), "tilesPerIPU" (4) and "ipuVersion" ("ipu2")."""
        return _attach(_described(DeviceType.IpuModel, options))

    def createSimDevice(self, options: Mapping[str, Any], /) -> DeviceInfo:
        """Return a device that behaves as IPUs do, but takes none from the system. The keys are the IPU model's."""
        return _attach(_described(DeviceType.Sim, options))

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        """Return a device that can compile and save executables, but not run them. The keys are the IPU model's."""
        syncPatternFromString(opts.get("syncPattern", "full"))
        return _described(DeviceType.OfflineIpu, opts)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo, /) -> DeviceInfo:
        """Return an offline device with the size and architecture of `deviceInfo`."""
        return self.createOfflineIPUDevice(
            {"numIPUs": deviceInfo.numIpus, "tilesPerIPU": deviceInfo.tilesPerIPU, "ipuVersion": deviceInfo.ipuVersion}
        )

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int, /) -> DeviceInfo:
        """Return an offline device for an architecture such as "ipu21", or a product such as "IPU-POD16" or "C600"."""
        products = {"C600": "ipu21", "POD": "ipu2", "2000": "ipu2", "BOW": "ipu2"}
        version = next((version for word, version in products.items() if word in system.upper()), system.split(":")[0])
        device = self.createOfflineIPUDevice({"numIPUs": numIpus, "ipuVersion": version})
        device._system = system
        return device


def syncPatternFromString(string: str, /) -> SyncPattern:
    """Return the SyncPattern named "full", "singlePipeline" or "replicaAndLadder"."""
    if string not in _SYNC_PATTERNS:
        raise popart_exception(f"Unknown syncPattern setting: {string}. Use one of {list(_SYNC_PATTERNS)}.")
    return _SYNC_PATTERNS[string]


def syncPatternToString(pattern: SyncPattern, /) -> str:
    """Return the name that `syncPatternFromString` takes."""
    return list(_SYNC_PATTERNS)[pattern]


def _availability() -> str:
    return (
        f"Ensure that there are sufficient IPUs available: the simulated Pod has {_POD} of {_TILES['ipu2']} tiles, and "
        f"{sum(len(device._ipus) for device in _attached)} IPUs are attached. Detach a device that is no longer needed."
    )


def _acquire(devices: list[DeviceInfo], connection: DeviceConnectionType) -> DeviceInfo | None:
    if connection is DeviceConnectionType.Never:
        raise popart_exception(
            "Trying to acquire a hardware device when connectionType is DeviceConnectionType::Never. "
            "To compile without attaching, use createOfflineIPUDevice."
        )
    # Devices that attach on demand would collide later, so IPUs that nobody has been given come first.
    device = next(
        (device for device in devices if not (device._overlaps(_acquired) or device._overlaps(_attached))), None
    )
    if connection is DeviceConnectionType.Always:
        device = _attach(device) if device else next((device for device in devices if device.attach()), None)
    elif devices:
        device = device or devices[0]
    if device:
        _acquired.add(device)
    return device


def _attach(device: DeviceInfo) -> DeviceInfo:
    device.attach()
    return device


def _described(type: DeviceType, options: Mapping[str, Any]) -> DeviceInfo:
    version = str(options.get("ipuVersion", "ipu2"))
    if version not in _TILES:
        raise popart_exception(f"Unknown ipuVersion '{version}'. Use one of {list(_TILES)}.")
    offline = type is DeviceType.OfflineIpu
    tiles = _count(options, "tilesPerIPU", _TILES[version] if offline else _MODEL_TILES) or _TILES[version]
    connection = DeviceConnectionType.Never if offline else DeviceConnectionType.Always
    return DeviceInfo(type, _count(options, "numIPUs", 1), tiles, version, connection)


def _count(options: Mapping[str, Any], key: str, default: int) -> int:
    text = str(options.get(key, default)).strip().removesuffix(".0")  # Programs work counts out with `/`.
    if not text.isdecimal():
        raise popart_exception(f"The device option '{key}' must be a whole number, but it is {text!r}.")
    return int(text)
