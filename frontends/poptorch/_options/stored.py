"""Options as plain data, which is how a saved executable holds them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from poprep.files.values import Decoder, Encoder
from poptorch import enums
from poptorch._options import strategies
from poptorch._options.store import OptionStore
from poptorch.options import Options

_GROUPS = ("Precision", "Training", "Distributed", "TensorLocations", "_Popart")
_SETTINGS = (
    "names_modules",
    "shows_progress",
    "relaxed",
    "updatable_buffers",
    "ipus_per_replica",
    "has_default_output",
)
_STRATEGIES = ("ShardedExecution", "PipelinedExecution", "SerialPhasedExecution", "ParallelPhasedExecution")


def options_as_data(options: Options) -> Any:
    """Return what `json.dumps` takes."""
    strategy = options._strategy
    data = {
        "values": OptionStore.toDict(options) | {name: getattr(options, f"_{name}") for name in _SETTINGS},
        "groups": {name: getattr(options, name).toDict() for name in _GROUPS},
        "strategy": next(name for name in _STRATEGIES if isinstance(strategy, getattr(strategies, name))),
        "steps": [[[stage.blocks, stage._ipu] for stage in step.stages] for step in strategy._steps],
        "automatic": getattr(strategy, "_automatic", None),
    }
    return _Encoder("").encode(data)


def options_from_data(encoded: Mapping[str, Any]) -> Options:
    """Undo `options_as_data`. In a job of as many processes, this one keeps its own place."""
    decoder = Decoder(lambda path: NotImplemented)
    decoder.tags["$enum"] = lambda pair: getattr(enums, pair[0])[pair[1]]
    decoder.tags["$dtype"] = lambda name: getattr(torch, name)
    data, options = decoder.decode(encoded), Options()
    for name in _SETTINGS:
        setattr(options, f"_{name}", data["values"].pop(name))
    options.createOrSet(**data["values"])
    for name, values in data["groups"].items():
        if name != "Distributed" or values["num_distributed_processes"] != options.Distributed.numProcesses:
            getattr(options, name).createOrSet(**values)
    options._strategy = getattr(strategies, data["strategy"])(*[data["automatic"]] * (data["automatic"] is not None))
    options._strategy._steps = [strategies.Phase(*(_stage(*stage) for stage in step)) for step in data["steps"]]
    return options


def _stage(blocks: list[str], ipu: int | None) -> strategies.Stage:
    stage = strategies.Stage(*blocks)
    return stage if ipu is None else stage.ipu(ipu)


class _Encoder(Encoder):
    def encode_other(self, value: Any) -> Any:
        if isinstance(value, Enum):  # `_Popart.set` takes PopART's as integers too.
            is_ours = type(value).__module__ == enums.__name__
            return {"$enum": [type(value).__name__, value.name]} if is_ours else value.value
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        if isinstance(value, set | frozenset):
            return self.encode(sorted(value))
        return os.fspath(value) if isinstance(value, os.PathLike) else super().encode_other(value)
