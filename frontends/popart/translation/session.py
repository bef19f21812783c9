"""From session options and a device to the settings of a compilation."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from ipusim.errors import popart_exception, poplar_exception
from ipusim.state import Numerics
from popart._internal.records import Record
from popart.devices import DeviceInfo
from popart.enums import DeviceType, SyntheticDataMode
from popart.options import SessionOptions
from popart.translation.checks import check_engine_options
from poprep.job.distribution import Distribution, distribute
from poprep.reports.review import check_placement, review
from poprep.session import SessionCore
from poprep.session.settings import Settings
from poprep.session.synthetic import Synthetic
from poprep_collectives.settings import POPLAR_ENGINE_OPTIONS

_NOT_HASHED = frozenset(
    str.split("""
    cachePath compileEngine dotChecks dotOpNames enableEngineCaching enableVariablesCaching
    exportPoplarComputationGraph exportPoplarVertexGraph finalDotOp firstDotOp globalReplicaOffset logDir
    separateCallOpPdfs serializedPoprithmsShiftGraphsDir
    """)
)
_SYNTHETIC: dict[SyntheticDataMode, Synthetic] = {
    SyntheticDataMode.Zeros: "zeros",
    SyntheticDataMode.RandomNormal: "normal",
    SyntheticDataMode.RandomUniform: "uniform",
}
_REPORT_SWITCHES = ("autoReport.all", "autoReport.outputGraphProfile", "autoReport.outputExecutionProfile")


def session_settings(options: SessionOptions, device: DeviceInfo, name: str = "") -> Settings:
    """Return what these options and this device mean now. Later changes to them have no effect on it."""
    options, engine = copy.copy(options), _engine_options(options)
    options.enableStochasticRounding |= _is_on(engine, "prng.enableStochasticRounding")
    options.enableFloatingPointChecks |= _is_on(engine, "debug.floatPointOpException")
    trap, is_hardware = options.enableFloatingPointChecks, device.type in (DeviceType.Ipu, DeviceType.OfflineIpu)
    kind = "IPU" if is_hardware else device.type.name
    facts = {
        "the device": f"{kind} {device.ipuVersion} {device.numIpus}x{device.tilesPerIPU}x{device.numWorkerContexts}"
    }
    uses_cache = options.enableEngineCaching and options.cachePath and is_hardware
    return Settings(
        _distribution(options),
        name,
        architecture=device.ipuVersion,
        is_hardware=is_hardware,
        ipus=max(device.numIpus // options._local_replicas, 1),
        numerics=Numerics("nan" if trap or _is_on(engine, "debug.nanOverflowMode") else "clip", trap),
        stochastic_rounding=options.enableStochasticRounding,
        checks_float8_scales=options.throwIfLog2ScaleTensorNotInRange,
        seed=_requested_seed(options),
        synthetic=_SYNTHETIC.get(options.syntheticDataMode),
        facts=facts | dict(_changed(options, SessionOptions(), "the option ")),
        shared=options._shared(),
        cache=Path(options.cachePath).expanduser().absolute() if uses_cache else None,
        saves_program=options.compileEngine,
        metadata={} if device.type is DeviceType.Cpu else _metadata(options, device),
    )


def prepare(core: SessionCore, settings: Settings, options: SessionOptions, device: DeviceInfo) -> None:
    """Raise what PopART and Poplar find only when they prepare the device, and write the reports that are wanted."""
    check_engine_options(options)
    replicas = options._local_replicas
    if device.numIpus < replicas and device.type is not DeviceType.Cpu:  # A CPU stands for any number of replicas.
        raise popart_exception(
            f"The device has {device.numIpus} IPUs, too few for {replicas} replicas. Acquire one with at least "
            f"{1 << (replicas - 1).bit_length()}."
        )
    check_placement(core.program, settings.ipus)
    review(core, settings.name, settings.is_hardware, report_folder(options))


def report_folder(options: SessionOptions) -> str | None:
    """Return the folder in which the engine options, or POPLAR_ENGINE_OPTIONS, ask for reports."""
    engine = _engine_options(options)
    return str(engine.get("autoReport.directory", ".")) if any(_is_on(engine, x) for x in _REPORT_SWITCHES) else None


def _engine_options(options: SessionOptions) -> dict[str, Any]:
    """Return the program's engine options, overridden by those in POPLAR_ENGINE_OPTIONS."""
    text = POPLAR_ENGINE_OPTIONS.text
    try:
        return {**options.engineOptions, **dict(json.loads(text))}
    except (ValueError, TypeError) as error:
        raise poplar_exception(
            f'POPLAR_ENGINE_OPTIONS must be a JSON object such as {{"autoReport.all": "true"}}, but it is {text!r}: '
            f"{error}"
        ) from None


def _is_on(engine_options: dict[str, Any], name: str) -> bool:
    return str(engine_options.get(name)).strip().lower() == "true"


def _distribution(options: SessionOptions) -> Distribution:
    if not options.enableDistributedReplicatedGraphs:
        return distribute(options.getGlobalReplicationFactor())
    return distribute(options.globalReplicationFactor, options._local_replicas, options.globalReplicaOffset)


def _requested_seed(options: SessionOptions) -> int | None:
    if (text := _engine_options(options).get("prng.seed")) is None:
        return None
    if not (str(text).isdecimal() and int(text) < 2**64):
        raise popart_exception(
            f"The engine option 'prng.seed' must be a whole number from 0 to 2**64 - 1, but it is {text!r}."
        )
    return int(text)


def _metadata(options: SessionOptions, device: DeviceInfo) -> dict[str, Any]:
    return {
        "replication_factor": options._local_replicas,
        "ipus": device.numIpus,
        "processes": options.globalReplicationFactor if options.enableDistributedReplicatedGraphs else 1,
        "ipu_version": int(device.ipuVersion.removeprefix("ipu")),
        "is_pod": "POD" in device._system.upper(),
        "engine_options": dict(options.engineOptions),
        "device_options": {"system": device._system, "tiles_per_ipu": device.tilesPerIPU},
    }


def _changed(record: Any, default: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Fields at their defaults are left out, so that a release which adds one still recognises older files."""
    for name in (field.name for field in fields(record) if field.name not in _NOT_HASHED):
        value, usual = getattr(record, name), getattr(default, name)
        if isinstance(value, Record):
            yield from _changed(value, usual, f"{prefix}{name}.")
        elif value != usual:
            items = value.items() if isinstance(value, dict) else value
            yield prefix + name, repr(sorted(map(repr, items)) if isinstance(value, dict | set) else value)
