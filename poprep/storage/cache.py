"""The executable cache: a folder whose files are found by their contents. It can save time, but never fail a run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from ipusim.errors import popart_exception
from poprep.storage.container import Container
from poprep.storage.executable_file import Executable, contents_of, identity_of, write_executable
from poprep.storage.identity import Identity

_log = logging.getLogger("popart.session")


def lookup(folder: Path, identify: Callable[[list[str]], Identity]) -> Iterator[tuple[Path, Executable]]:
    """Yield the sound files of a session. `identify` gives its identity, supposing that these tensors are folded."""
    likely = identify([]).hash
    for path in _candidates(folder, f"{likely}.popef"):
        try:
            with Container(path, "executable") as container:
                theirs = identity_of(container)
                if not (theirs and container.manifest["compiled"] and theirs == identify(list(theirs.folded))):
                    continue
                executable = contents_of(container)
        except popart_exception as error:
            _log.info("Ignoring a file in the cache: %s", error)
            continue
        if path.name == f"{executable.hash}.popef":
            _log.debug("PopEF file inferred to have hash %d: %s", executable.hash, path)
        yield path, executable


def store(path: Path, executable: Executable) -> None:
    """Ranks may race to do this: each replaces the file with a whole one."""
    try:
        write_executable(path, executable)
    except popart_exception as error:
        _log.warning("The executable was not cached. %s", error)


def _candidates(folder: Path, likely: str) -> Iterator[Path]:
    try:
        if (folder / likely).is_file():
            yield folder / likely
        others = (path for path in sorted(folder.iterdir()) if path.name != likely and path.suffix != ".partial")
        yield from filter(Path.is_file, others)
    except OSError as error:
        _log.debug("The cache cannot be read: %s", error)
