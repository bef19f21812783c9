"""What session options and a device mean for the executable cache: whether it is on, and what they add to its key."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipusim.program import Program
from ipusim.site import MAIN, WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST
from popart._internal.records import Record
from popart.devices import DeviceInfo
from popart.enums import DeviceType
from popart.options import SessionOptions
from poprep.compiler.custom import definitions_digest
from poprep.compiler.training.seeds import SEED_NAME
from poprep.session import Distribution
from poprep.session.executable import ExecutableSource

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

_NOT_HASHED = frozenset(
    str.split("""
    cachePath compileEngine dotChecks dotOpNames enableEngineCaching enableVariablesCaching
    exportPoplarComputationGraph exportPoplarVertexGraph finalDotOp firstDotOp globalReplicaOffset logDir
    separateCallOpPdfs serializedPoprithmsShiftGraphsDir
    """)
)


class CacheClient(ExecutableSource):
    """The executable of a session that is set up with `SessionOptions`."""

    def __init__(self, options: SessionOptions, device: DeviceInfo, distribution: Distribution) -> None:
        self.options, self.device = options, device
        enabled = options.enableEngineCaching and options.cachePath and self.is_hardware
        super().__init__(Path(options.cachePath).expanduser().absolute() if enabled else None, distribution)

    @property
    def is_hardware(self) -> bool:
        return self.device.type in (DeviceType.Ipu, DeviceType.OfflineIpu)

    def _common_facts(self, has_custom_ops: bool) -> dict[str, str]:
        device = self.device
        kind = "IPU" if self.is_hardware else device.type.name
        described = f"{kind} {device.ipuVersion} {device.numIpus}x{device.tilesPerIPU}x{device.numWorkerContexts}"
        facts = {"the device": described, **dict(_changed(self.options, SessionOptions(), "the option "))}
        return facts | {"the custom ops' code": definitions_digest()} if has_custom_ops else facts

    def _describe(self, program: Program, iterations: int, trains: bool) -> Executable:
        """A file's contents, without variables."""
        from poprep.session.executable_file import Executable

        options, device = self.options, self.device
        types = {name: (s.type, s.direction) for name, s in program.streams.items()}
        types |= {name: (v.type.with_shape(v.host_shape), v.role) for name, v in program.variables.items()}  # type: ignore[misc]
        metadata = {
            "replication_factor": options._local_replicas,
            "ipus": device.numIpus,
            "processes": program.replicas if options.enableDistributedReplicatedGraphs else 1,
            "device_iterations": iterations,
            "ipu_version": int(device.ipuVersion.removeprefix("ipu")),
            "is_pod": "POD" in device._system.upper(),
            "is_inference": not trains,
            "engine_options": dict(options.engineOptions),
            "device_options": {"system": device._system, "tiles_per_ipu": device.tilesPerIPU},
            "seed_handle": SEED_NAME if SEED_NAME in program.variables else "",
            "anchors": [
                {"name": name, "use": use, "dtype": type.dtype.name, "shape": list(type.shape)}
                for name, (type, use) in types.items()
            ],
            "programs": {"load": WEIGHTS_FROM_HOST, "main": MAIN, "save": WEIGHTS_TO_HOST},
        }
        stored = program if options.compileEngine else replace(program, entries={}, constants={})
        return Executable(self.identity.hash, stored, metadata, self.identity)


def _changed(record: Any, default: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Fields at their defaults are left out, so that a release which adds one still recognises older files."""
    for name in (field.name for field in fields(record) if field.name not in _NOT_HASHED):
        value, usual = getattr(record, name), getattr(default, name)
        if isinstance(value, Record):
            yield from _changed(value, usual, f"{prefix}{name}.")
        elif value != usual:
            items = value.items() if isinstance(value, dict) else value
            yield prefix + name, repr(sorted(map(repr, items)) if isinstance(value, dict | set) else value)
