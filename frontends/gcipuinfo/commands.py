"""The `gc-*` commands, which describe the simulated system."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import NoReturn

from gcipuinfo import BoardType, ClockFrequency, DeviceId, IpuArchitecture, gcipuinfo

_IPUS_PER_MACHINE = 4
_OWN_SYSTEM = "Each process simulates a system of its own, so no other process is ever attached to these IPUs."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(f"{message}. The IPUs are simulated: there are no sensors, registers or partitions to read.")


def inventory() -> None:
    """gc-inventory: print every IPU's attributes."""
    parser = _Parser(description="Print the attributes of each simulated IPU.")
    parser.add_argument("-j", "--json-output", "--json", action="store_true", help="print JSON")
    as_json, devices = parser.parse_args().json_output, gcipuinfo().getDevices()
    print(json.dumps({"devices": devices}, indent=2) if as_json else "\n".join(map(_listing, devices)))


def info() -> None:
    """gc-info: list the devices, or print one fact."""
    parser = _Parser(description="Describe the simulated devices.")
    parser.add_argument("-d", "--device-id", type=int, default=0, help="the IPU to describe (default: 0)")
    question = parser.add_mutually_exclusive_group()
    for *flags, text in [
        ("-l", "-a", "--list-devices", "--list-all-devices", "list the devices of every size (the default)"),
        ("-i", "--device-info", "print the IPU's attributes"),
        ("--ipu-count", "print the number of IPUs"),
        ("--ipu-arch", "print the IPU's architecture"),
        ("--tile-clock-speed", "print the IPU's nominal clock rate"),
    ]:
        question.add_argument(*flags, action="store_true", help=text)
    options, system = parser.parse_args(), gcipuinfo()
    try:
        device = system.getAttributesForDevice(options.device_id)
    except ValueError as error:
        sys.exit(f"{parser.prog}: {error}")
    if options.device_info:
        print(_listing(device))
    elif options.ipu_count:
        print(len(system.getDevices()))
    elif options.ipu_arch or options.tile_clock_speed:
        print(device[IpuArchitecture if options.ipu_arch else ClockFrequency])
    else:
        _list_devices(len(system.getDevices()))


def monitor() -> None:
    """gc-monitor: list the machines and their IPUs."""
    parser = _Parser(description=f"List the simulated machines. {_OWN_SYSTEM}")
    parser.add_argument("-j", "--json-output", "--json", action="store_true", help="print JSON")
    parser.add_argument("--no-card-info", action="store_true", help="leave the machines out")
    options = parser.parse_args()
    ipus = [] if options.no_card_info else gcipuinfo().getDevices()
    machines = [ipus[first : first + _IPUS_PER_MACHINE] for first in range(0, len(ipus), _IPUS_PER_MACHINE)]
    if options.json_output:
        print(json.dumps({"cards": [{"ipus": machine} for machine in machines], "note": _OWN_SYSTEM}))
        return
    for index, (first, *_, last) in enumerate(machines):
        print(f"Machine {index}: IPUs {first[DeviceId]} to {last[DeviceId]}, {first[BoardType]}, simulated")
    print(_OWN_SYSTEM)


def reset() -> None:
    """gc-reset: succeed with any arguments, since scripts call it before a job."""
    print(f"There is nothing to reset. {_OWN_SYSTEM}")


def hardware_test() -> NoReturn:
    """The commands that measure real IPUs: fail with the reason."""
    sys.exit(
        f"{Path(sys.argv[0]).name} measures hardware, and poprep's IPUs are simulated. For estimates of a program's "
        "memory, traffic and step time, run `poprep report -- python program.py`."
    )


def _listing(device: dict[str, str]) -> str:
    return "Device:" + "".join(f"\n  {name}: {value}" for name, value in device.items())


def _list_devices(ipus: int) -> None:
    from popart import DeviceManager

    print("Graphcore device listing:")
    for power in range(ipus.bit_length()):
        for device in DeviceManager().enumerateDevices(numIpus=1 << power):
            print(f"-+- Id: [{device.id}], target: [{'Multi IPU' if power else 'Simulated'}], IPUs: {device.driverIds}")
