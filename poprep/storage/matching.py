"""Pairing a checkpoint's tensors with a session's variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ipusim.errors import popart_exception
from ipusim.state import Variable
from poprep.session import SessionCore
from poprep.storage.checkpoint_file import STATE_NAME, CheckpointFile, Listed

Rename = Mapping[str, str] | Callable[[str], str] | None

_RANDOM_ROLES = ("seed", "rng_state")


@dataclass(frozen=True)
class Match:
    sources: dict[str, str]
    """For each variable to load, its name in the file."""
    warnings: list[str]


def match(file: CheckpointFile, core: SessionCore, strict: bool, rename: Rename) -> Match:
    """Decide what to load, or raise one error that lists every difference."""
    path, variables, names = file.container.path, core.saved_variables, _session_names(file, rename)
    sources, differences = {}, []
    for name, source in names.items():
        listed = file.listed[source]
        label = repr(source) if name == source else f"{source!r} (renamed {name!r})"
        if name in variables:
            if difference := _difference(listed, variables[name]):
                differences.append(f"{label} {difference}")
            elif name in core.weights.read_only:
                differences.append(f"{label} is a read-only memmap in the session: open it as 'r+'")
            else:
                sources[name] = source
        elif listed.role == "weight" and (constant := core.constant(name)) is not None:
            if core.traits.constant_weights:
                raise popart_exception(
                    f"Cannot load '{path}': this session has compiled its weights, such as {name!r}, in as constants. "
                    "Create it with SessionOptions.constantWeights = False."
                )
            if not np.array_equal(constant, file[source]):
                differences.append(f"{label} is a constant in the session, and has another value in the file")
        elif core.traits.trains or listed.role == "weight":
            differences.append(f"{label} is only in the file")
    for name, variable in variables.items():
        # ONNX has no place for a seed, so a converted file is complete without one.
        if name not in names and not (file.replicas is None and variable.role in _RANDOM_ROLES):
            differences.append(f"{name!r} is only in the session")

    listing = "".join(f"\n  {difference}" for difference in differences)
    # Seeds have the same name in every model, so they alone are no match.
    if differences and all(variables[name].role in _RANDOM_ROLES for name in sources):
        raise popart_exception(
            f"Nothing in '{path}' matches this session:{listing}\nCheck that it is this model's checkpoint, or map "
            "the file's names to the session's with `rename`."
        )
    if differences and strict:
        raise popart_exception(
            f"'{path}' does not match this session, which is unchanged:{listing}\nMap the file's names to the "
            "session's with `rename`, or load only what matches with strict=False."
        )
    warnings = [f"These tensors were not loaded from '{path}':{listing}"] if differences else []
    replicas = core.program.replicas
    if file.replicas != replicas and (merged := [x for x in sources.values() if file.listed[x].per_replica]):
        warnings.append(
            f"'{path}' has a value of {', '.join(map(repr, merged))} for each of {file.replicas} replicas, but this "
            f"session has {replicas}. Every replica gets the value of its group's first replica."
        )
    return Match(sources, warnings)


def _session_names(file: CheckpointFile, rename: Rename) -> dict[str, str]:
    """Map each name in the session to that in the file. Optimizer state follows its weight."""
    if rename is None:
        return {name: name for name in file}
    if callable(rename):
        rename = {name: rename(name) for name, listed in file.listed.items() if listed.role == "weight"}
    elif not isinstance(rename, Mapping):
        raise TypeError(f"rename is a dict from the file's names to the session's, or a function, not {rename!r}.")
    if unknown := [name for name in rename if name not in file]:
        raise popart_exception(
            f"rename has {unknown}, which '{file.container.path}' does not. It maps names in the file to names in "
            "the session; `poprep inspect` lists the former."
        )
    renamed = {name: rename[name] if name in rename else _following(file, name, rename) for name in file}
    if clashes := [name for name, count in Counter(renamed.values()).items() if count > 1]:
        raise popart_exception(f"rename gives several tensors of '{file.container.path}' the name {clashes[0]!r}.")
    return {new: name for name, new in renamed.items()}


def _following(file: CheckpointFile, name: str, rename: Mapping[str, str]) -> str:
    state = STATE_NAME.fullmatch(name) if file.listed[name].role == "optimizer_state" else None
    return state["prefix"] + rename[state["weight"]] if state and state["weight"] in rename else name


def _difference(listed: Listed, variable: Variable) -> str | None:
    stored, count = listed.stored, variable.grouping.count
    types = f"{stored} in the file and {variable.type.with_shape(variable.host_shape)} in the session"
    if listed.grouping and listed.grouping.count != count:
        return f"has {listed.grouping.count} replica groups in the file and {count} in the session: it is {types}"
    return f"is {types}" if (stored.shape, stored.dtype) != (variable.host_shape, variable.type.dtype) else None
