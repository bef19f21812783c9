"""PopTorch's executable files: poprep's own, with a description of the program's interface and a pickle of objects.

Loading does not run `forward`, so a file keeps its meaning however later releases would record the model.
"""

from __future__ import annotations

import functools
import io
import json
import pickle
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ipusim.wording import first_few
from poprep.compiler.groups import GroupRule
from poprep.compiler.training.anchors import anchor_stream
from poprep.job.together import write_once
from poptorch._arguments import Arguments
from poptorch._executing.compiled import Compiled, OtherOptions
from poptorch._executing.runner import Runner
from poptorch._executing.source import TorchSource
from poptorch._executing.variants import Invocation, Variant
from poptorch._guards.reads import Guard, Place, Reads
from poptorch._recording.interface import Interface
from poptorch._recording.placing import Layout
from poptorch._weights import variables_of
from poptorch.enums import OutputMode
from poptorch.options import FileName, Options
from poptorch.poptorch_core import Error

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

_VERSION = 2
_DESCRIPTION, _OBJECTS = "poptorch.json", "poptorch.objects"
_VERSION_1_PICKLE = "poptorch.pickle"
_MODULE_STATE = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


@dataclass
class Saved:
    """The contents of a file."""

    path: Path
    executable: Executable
    example: tuple[Any, Any]
    sharings: dict[str, GroupRule]
    rng_state: list[int]
    model: torch.nn.Module | None = None
    options: Options | None = None
    optimizer: Any = None
    description: Mapping[str, Any] | None = None
    """Version 1 has none."""
    result: Any = None
    outputs: Any = None


def write(path: FileName, runner: Runner, export_model: bool, save_rng_state: bool) -> None:
    """Write the file, which appears whole or not at all. Every rank calls this."""
    from poprep.session.executable_file import located, write_executable
    from poptorch._options.stored import options_as_data

    variant, module = runner.variant, runner.module
    interface, core = variant.interface, variant.compiled.core
    description = {
        "version": _VERSION,
        "options": options_as_data(runner.options),
        "sharings": {name: asdict(sharing) for name, sharing in runner.sharings.items()},
        "rng_state": list(map(str, runner.random_state if save_rng_state else ())),
        "layout": asdict(interface.layout),
        "inputs": interface.inputs,
        "written_inputs": interface.written_inputs,
        "fixed_buffers": {name: str(checksum) for name, checksum in interface.fixed_buffers.items()},
        "tensor_names": variant.compiled.tensor_names(),
        "modules": _classes(module),
        "attributes": dict(_plain_guards(module, variant.guards)),
        "changes_python_state": bool(interface.writes or interface.rebound),
    }
    objects = {
        "example": variant.example.call_with(variant.example.tensors),
        "result": interface.result,
        "outputs": interface.outputs,
        **({"model": module, "optimizer": runner.optimizer} if export_model else {}),
    }
    torch.save(objects, buffer := io.BytesIO())
    parts = {_DESCRIPTION: json.dumps(description).encode(), _OBJECTS: buffer.getvalue()}
    executable = variant.compiled.compilation.contents(
        core.program, {key: np.frombuffer(x, np.uint8) for key, x in parts.items()}
    )
    target = located(path, "model.poptorch")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_once(core.distribution, "saving an executable", lambda: write_executable(target, executable))


def read(path: FileName) -> Saved:
    """Read a file of any version. Like any pickle, that can run code."""
    from poprep.session.executable_file import located, read_executable
    from poptorch._options.stored import options_from_data

    executable = read_executable(path := located(Path(path), "model.poptorch"))
    parts = executable.variables
    if _VERSION_1_PICKLE in parts:
        old = _unpickled(parts[_VERSION_1_PICKLE])
        return Saved(path, executable, old["example"], old["sharings"], old["rng_state"], *(old["executor"] or ()))
    if _DESCRIPTION not in parts:
        raise Error(f"'{path}' was not written by PopTorch. Save one with compileAndExport.")
    description = json.loads(parts[_DESCRIPTION].tobytes())
    if description["version"] > _VERSION:
        raise Error(
            f"'{path}' has version {description['version']}, but this release reads {_VERSION}. Upgrade poprep."
        )
    return Saved(
        path,
        executable,
        sharings={name: GroupRule(**fields) for name, fields in description["sharings"].items()},
        rng_state=list(map(int, description["rng_state"])),
        options=options_from_data(description["options"]),
        description=description,
        **_unpickled(parts[_OBJECTS]),
    )


def restore(saved: Saved, runner: Runner, arguments: Arguments, is_own_model: bool) -> None:
    """Give the runner the file's program. If that cannot serve the model as it is, compile one.

    Raise Error instead if the file was made for other options, or for another model than one that `is_own_model`.
    """
    learns, program = runner.optimizer is not None, saved.executable.program
    call, rules = runner.describe(arguments, learns)
    differences = list(_differences(saved, runner, call))
    if differences and not is_own_model:
        raise Error(
            f"The executable was compiled for another model. These differ: {first_few(differences)}. Wrap the "
            "model as it was then, or let it compile."
        )
    assert saved.executable.identity
    fits = program and not differences and saved.executable.identity.facts["the optimizer"] == (call.optimizer or "")
    with runner.compiling(), suppress(*[OtherOptions] * is_own_model):  # Its own options may mean more by now.
        if found := (_described if saved.description else _recorded)(saved, runner, call) if fits else None:
            interface, guards, names = found
            compiled = Compiled(
                TorchSource.of_file(saved.executable, saved.path, names), interface, runner.options, rules
            )
            runner.check_shared_memory(call.weights, compiled, [])
            runner.switch_to(runner.variants.add(Variant(call.facts, guards, arguments, interface, compiled)))
            return
    runner.select(arguments, learns)


def _described(saved: Saved, runner: Runner, call: Invocation) -> tuple[Interface, list[Guard], list[str]] | None:
    description = saved.description or {}
    if description["changes_python_state"]:
        return None
    fixed = {name: int(checksum) for name, checksum in description["fixed_buffers"].items()}
    inputs, written = description["inputs"], description["written_inputs"]
    interface = Interface(Layout(**description["layout"]), inputs, written, saved.result, saved.outputs, dict(fixed))
    places = [
        Place(part, key, f"{name}.{key}") for name, part in runner.module.named_modules() for key in _MODULE_STATE
    ]
    guards = Reads(call.names).guard(places) + list(_stored_guards(runner.module, description["attributes"]))
    return interface, guards, description["tensor_names"]


def _recorded(saved: Saved, runner: Runner, call: Invocation) -> tuple[Interface, list[Guard], list[str]] | None:
    """Version 1 does not say which output is which. A recording has the same ones in the same order, by other names."""
    assert saved.executable.program
    if call.optimizer and any(x.tensor.requires_grad != x.is_trained for x in call.weights.values()):
        return None  # The stored program would train parameters that the optimizer lacks.
    recorded, _, recording = runner.record(call.arguments, call.optimizer is not None)
    interface, options, prefix = recording.interface, runner.options, anchor_stream("")
    anchored = {anchor[0] for anchor in options.anchored_tensors.values()}
    streams = [x.removeprefix(prefix) for x in saved.executable.program.streams if x.startswith(prefix)]
    outputs, written = [y for y in interface.outputs if isinstance(y, str)], list(interface.written_inputs.values())
    is_stored_at_once = options.output_mode in (OutputMode.All, OutputMode.EveryN)
    new = list(dict.fromkeys([*outputs, *written] if is_stored_at_once else [*written, *outputs]))
    old = [name for name in streams if name not in anchored]
    if len(new) != len(old) or interface.writes or recorded.weights.keys() != call.weights.keys():
        return None
    names = dict(zip(new, old))
    interface.outputs = [names[y] if isinstance(y, str) else y for y in interface.outputs]
    interface.written_inputs = {path: names[name] for path, name in interface.written_inputs.items()}
    return interface, recording.guards, streams


def _differences(saved: Saved, runner: Runner, call: Invocation) -> Iterator[str]:
    if program := saved.executable.program:
        ours = variables_of(call.weights, runner.options._total_replicas, runner.sharings)
        tables = ours, {name: x for name, x in program.variables.items() if x.role == "weight"}
        was, now = ({name: (x.host_shape, x.type.dtype) for name, x in table.items()} for table in tables)
        is_state = saved.description and saved.description["changes_python_state"]
        yield from (f"'{x}'" for x in {**was, **now} if was.get(x) != now.get(x) and (x in ours or not is_state))
    if description := saved.description:
        stored, classes = description["modules"], _classes(runner.module)
        changed = [name for name in {**stored, **classes} if stored.get(name) != classes.get(name)]
        yield from (f"the class of model.{name}".rstrip(".") for name in changed)
        if not changed and not description["changes_python_state"]:
            guards = _stored_guards(runner.module, description["attributes"])
            yield from (x.place.label for x in guards if x.place.name != "training" and not x.holds(call.names))


def _classes(module: torch.nn.Module) -> dict[str, str]:
    return {name: type(part).__name__ for name, part in module.named_modules()}


def _plain_guards(module: torch.nn.Module, guards: Any) -> Iterator[tuple[str, Any]]:
    """Yield those whose place has a path from the model, and whose value is text, a number or a tensor."""
    for guard in guards:
        is_plain = isinstance(guard.expected, str) or (guard.tensors and guard.value is guard.tensors[0])
        if (
            is_plain
            and not guard.place.name.startswith("_")
            and _place(module, guard.place.label).key == guard.place.key
        ):
            yield guard.place.label, guard.expected


def _stored_guards(module: torch.nn.Module, attributes: Mapping[str, Any]) -> Iterator[Guard]:
    return (Guard(_place(module, label), expected, NotImplemented) for label, expected in attributes.items())


def _place(module: torch.nn.Module, label: str) -> Place:
    *path, name = label.split(".")
    owner = functools.reduce(lambda x, key: getattr(x, key, None), path[1:], module)
    return Place(owner if hasattr(owner, "__dict__") else {}, name, label)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Version 1 names this class as it was then called."""
        return GroupRule if (module, name) == ("poprep.onnx.marks", "Sharing") else super().find_class(module, name)


def _unpickled(data: np.ndarray) -> Any:
    module = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)
    return torch.load(io.BytesIO(data.tobytes()), weights_only=False, pickle_module=module)
