"""Simulated devices."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class DeviceInfo:
    numIpus: int


class DeviceManager:
    def acquireAvailableDevice(self, numIpus: int = 1) -> DeviceInfo:
        return DeviceInfo(numIpus)
