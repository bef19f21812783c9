"""The executable cache: a folder of executable files. It can save time, but never fail a run."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.files.container import Container
from poprep.host.weightless import is_weightless
from poprep.session.executable_file import Executable, contents_of, identity_of, write_executable
from poprep.session.identity import Identity, differ_only_in_folded

_log = logging.getLogger("popart.session")


def lookup(folder: Path, identify: Callable[[list[str]], Identity]) -> Iterator[tuple[Path, Executable]]:
    """Yield the sound files of a session. `identify` gives its identity, supposing that these tensors are folded."""
    if is_weightless():
        return
    for path in _candidates(folder, identify([]).hash):
        try:
            with Container(path, "executable") as container:
                theirs = identity_of(container)
                if not (theirs and container.manifest["compiled"]):
                    continue
                if theirs != identify(list(theirs.folded)).stamped():
                    continue
                executable = contents_of(container)
        except popart_exception as error:
            _log.info("Ignoring a file in the cache: %s", error)
            continue
        if path.name == f"{executable.hash}.popef":
            _log.debug("PopEF file inferred to have hash %d: %s", executable.hash, path)
        yield path, executable


def store(path: Path, executable: Executable) -> None:
    """Write a file into the cache, or warn. Jobs may race to do this: each replaces the file with a whole one."""
    if is_weightless():  # Its constants and variables are placeholders.
        return
    try:
        write_executable(path, executable)
    except popart_exception as error:
        _log.warning("The executable was not cached. %s", error)


def _candidates(folder: Path, likely: int) -> Iterator[Path]:
    """A file named `<number>.popef` is taken to have that hash, so a miss opens none of the cache's other entries."""
    first = folder / f"{likely}.popef"
    try:
        if first.is_file():
            yield first
        for name in sorted(os.listdir(folder)):
            numbered = re.fullmatch(r"([0-9]+)\.popef", name)
            may_match = differ_only_in_folded(int(numbered[1]), likely) if numbered else not name.endswith(".partial")
            if may_match and name != first.name and (folder / name).is_file():
                yield folder / name
    except OSError as error:
        _log.debug("The cache cannot be read: %s", error)
