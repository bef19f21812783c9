"""Where a session's Program came from, and its file in the executable cache."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from poprep.job.distribution import Distribution
from poprep.job.together import write_once
from poprep.session.identity import ExecutableInfo, Identity

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable

_log = logging.getLogger("popart.session")


class ExecutableSource(ABC):
    """A front end says what identifies its Program, and compiles it. HDF5 is imported only if there is a cache."""

    def __init__(self, folder: Path | None, distribution: Distribution) -> None:
        self.folder, self.distribution = folder, distribution
        self.found: Path | None = None
        """The file in the cache that matches."""
        self.deserialized = False

    @property
    @abstractmethod
    def identity(self) -> Identity: ...

    def info(self) -> ExecutableInfo:
        hash = self.identity.hash
        path = self.found or (self.folder and self.folder / f"{hash}.popef")
        return ExecutableInfo(hash, path, self.found is not None, self.deserialized)

    def fill_cache(self, contents: Callable[[], Executable]) -> None:
        """Write the file unless it was found. The ranks of a spread job return once it exists."""
        if self.folder:
            from poprep.session import cache

            path = self.folder / f"{self.identity.hash}.popef"

            def write() -> None:
                if not self.found:
                    cache.store(path, replace(contents(), from_cache=True))

            write_once(self.distribution, "filling the executable cache", write)

    def _lookup(self, identify: Callable[[list[str]], Identity]) -> Iterator[tuple[Path, Executable]]:
        if self.folder:
            from poprep.session import cache

            yield from cache.lookup(self.folder, identify)

    def _note_loaded(self, path: Path) -> None:
        _log.info("Loading serialized PopART executable from %s", path)
        self.deserialized = True

    def _note_compiling(self) -> None:
        _log.info("Starting compilation")
