"""What the IPUs of the simulated system are. They have no sensors, so asking for a measurement raises."""

from __future__ import annotations

from typing import NoReturn

DeviceId = "id"
BoardType = "board type"
IpuArchitecture = "ipu architecture"
ClockFrequency = "clock"
IpuPower = "ipu power"
TotalBoardPower = "total board power"
AverageBoardTemp = "average board temp"
AverageDieTemp = "average die temp"
IpuUtilisation = "ipu utilisation"
IpuUtilisationSession = "ipu utilisation (session)"
UserProcessId = "user process id"


class Attributes(dict[str, str]):
    """One IPU's attributes, as text."""

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"A simulated IPU has no {name!r}: it has no sensors or driver, and no other process can attach to it. "
            f"Its attributes are {', '.join(self)}."
        )


class gcipuinfo:
    """The single IPUs that `popart.DeviceManager` hands out. Every discovery mode finds the same ones."""

    def __init__(self, discoveryMode: object = None) -> None:
        pass

    def setUpdateMode(self, autoUpdate: bool) -> None:
        """Accepted without effect: no attribute changes."""

    def updateData(self) -> None:
        """Accepted without effect: no attribute changes."""

    def getDevices(self) -> list[Attributes]:
        """Return the attributes of each IPU, in order of id."""
        from ipusim.devices import ARCHITECTURES
        from popart import DeviceManager

        devices = DeviceManager().enumerateDevices(numIpus=1)
        chip = ARCHITECTURES[devices[0].ipuVersion]
        common = {
            "target": "Simulated",
            BoardType: chip.name,
            IpuArchitecture: devices[0].ipuVersion,
            ClockFrequency: f"{chip.clock_hz / 1e6:.0f}MHz",
            "tiles": str(chip.tiles),
            "bytes per tile": str(chip.tile_bytes),
            "remote buffers": "1",
        }
        return [Attributes({DeviceId: str(device.id), **common}) for device in devices]

    def getAttributesForDevice(self, deviceId: int) -> Attributes:
        """Return one IPU's attributes. Raise ValueError if there is no such IPU."""
        devices = self.getDevices()
        if deviceId not in range(len(devices)):
            raise ValueError(f"There is no IPU {deviceId!r}: the simulated system has IPUs 0 to {len(devices) - 1}.")
        return devices[deviceId]

    def getNamedAttributeForDevice(self, deviceId: int, name: str) -> str:
        """Return one attribute of one IPU. Raise KeyError for a measurement, such as `IpuPower`."""
        return self.getAttributesForDevice(deviceId)[name]

    def getNamedAttributeForAll(self, name: str) -> list[str]:
        """Return one attribute of each IPU. Raise KeyError for a measurement, such as `IpuPower`."""
        return [device[name] for device in self.getDevices()]
