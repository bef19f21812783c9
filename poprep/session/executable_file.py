"""The executable format: any of a Program, a description of the session, its identity, and variables' values."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from ipusim.program import Program
from poprep.files.atomic import FileName
from poprep.files.container import Container, dataset_path, writing
from poprep.session import codec
from poprep.session.identity import Identity
from poprep.version import POPREP_VERSION

EXECUTABLE_NAME = "executable.popef"
VARIABLES_NAME = "variables.popef"


@dataclass(frozen=True)
class Executable:
    hash: int
    program: Program | None = None
    """Without entries if the session did not compile its engine, but with its variables, streams and buffers."""
    metadata: Mapping[str, Any] | None = None
    """The device, the options and the anchors, for readers."""
    identity: Identity | None = None
    """With it, a session can tell that the Program is its own."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The number that fills a variable at first, where that depends on neither the model nor the optimizer."""
    variables: Mapping[str, np.ndarray] = field(default_factory=dict)
    from_cache: bool = False
    """The cache wrote it, and not a call of the user's."""


def located(path: FileName, name: str) -> Path:
    """`path` itself, or the file called `name` in it if it stands for a folder."""
    target = Path(path).expanduser()
    return target / name if target.is_dir() or os.fspath(path).endswith(os.sep) else target


def write_executable(path: FileName, executable: Executable) -> None:
    """Write the file, which appears whole or not at all."""
    identity = executable.identity
    with writing(path, "executable") as writer:
        if executable.program:
            encoded, arrays = codec.encode(executable.program, "constants")
            writer.add_json("program", encoded)
            for dataset, array in arrays.items():
                writer.add(dataset, array)
        for name, value in executable.variables.items():
            writer.add(dataset_path("variables", name), value)
        writer.contents = {
            "hash": str(executable.hash),  # Many JSON readers would round a 64-bit number.
            "compiled": bool(executable.program and executable.program.entries),
            "from_cache": executable.from_cache,
            "metadata": executable.metadata,
            "identity": identity and vars(identity.stamped()),
            "defaults": executable.defaults,
            "variables": list(executable.variables),
        }


def read_executable(path: FileName) -> Executable:
    """Read and check a whole file. A folder stands for its executable.popef and, if it has one, its variables.popef."""
    path = Path(path).expanduser()
    if not path.is_dir():
        with Container(path, "executable") as container:
            return contents_of(container)
    executable = read_executable(path / EXECUTABLE_NAME)
    if not (path / VARIABLES_NAME).exists():
        return executable
    other = read_executable(path / VARIABLES_NAME)
    if other.hash != executable.hash:
        raise popart_exception(
            f"{VARIABLES_NAME} in '{path}' belongs to the executable {other.hash}, but {EXECUTABLE_NAME} is "
            f"{executable.hash}. Save both from one session, or name {EXECUTABLE_NAME} itself."
        )
    return replace(executable, variables=other.variables, from_cache=False)


def read_program(path: FileName) -> Program:
    """Return the Program of an executable file, with the constants that it was compiled with."""
    program = read_executable(path).program
    if not (program and program.entries):
        raise popart_exception(f"'{path}' holds no compiled program. Save one with compileAndExport.")
    return program


def identity_of(container: Container) -> Identity | None:
    """Return the identity of an open file, or None if it was saved without one."""
    with _interpreting(container):
        return container.manifest["identity"] and Identity(**container.manifest["identity"])


def contents_of(container: Container) -> Executable:
    """Read and check all that an open file holds."""
    manifest = container.manifest
    with _interpreting(container):
        encoded = container.read_json("program") if "program" in container.datasets else None
        return Executable(
            int(manifest["hash"]),
            encoded and codec.decode(encoded, container.read),
            manifest["metadata"],
            identity_of(container),
            manifest["defaults"],
            {name: container.read(dataset_path("variables", name)) for name in manifest["variables"]},
            manifest["from_cache"],
        )


@contextmanager
def _interpreting(container: Container) -> Iterator[None]:
    """Bytes that have passed their checksum are as they were written, so failing to understand them is not damage."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise popart_exception(
            f"'{container.path}' is intact, but holds something that poprep {POPREP_VERSION} does not know "
            f"({type(error).__name__}: {error}). It was written by {container.manifest.get('writer')}. Upgrade poprep, "
            "or compile the session again. If a custom op's attributes have changed, restore them."
        ) from None
