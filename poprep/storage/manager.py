"""A folder of numbered checkpoints."""

from __future__ import annotations

import fcntl
import operator
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ipusim.errors import popart_exception
from poprep.session import core_of
from poprep.session.agreement import agree
from poprep.storage.container import FileName
from poprep.storage.errors import DamagedFileError, jointly
from poprep.storage.loading import load
from poprep.storage.matching import Rename
from poprep.storage.saving import save

_NAME = re.compile(r"step-(\d+)\.h5")
_LEFTOVERS = ".step-*.h5.*.partial"


class CheckpointManager:
    """Keeps the `keep` latest checkpoints in `folder`, or all of them if that is None. Every rank makes the calls."""

    def __init__(self, folder: FileName, keep: int | None = 3) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise popart_exception(f"keep is {keep}, but must be at least 1, or None to keep every checkpoint.")
        self.folder = Path(folder).expanduser()
        self.keep = keep

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}.h5"

    def steps(self) -> list[int]:
        """The steps that have a file, in ascending order."""
        return [step for step, _ in self._files()]

    def save(self, session: Any, step: int, metadata: Any = None) -> Path:
        """Save, and only then delete the files that are no longer among the latest. Return the new file's path."""
        if operator.index(step) < 0:
            raise popart_exception(f"The step is {step}, but must be 0 or more.")
        save(core_of(session), self.path(step), metadata, partial(self._tidying, step))
        if later := [other for other in self.steps() if other > step]:
            warnings.warn(
                f"Step {step} was saved in '{self.folder}', which also has the steps {later}. `restore` prefers those "
                "if they are sound: delete them, or use a new folder for a new run.",
                stacklevel=2,
            )
        return self.path(step)

    def restore(self, session: Any, strict: bool = True, rename: Rename = None) -> tuple[int, Any] | None:
        """Load the latest sound file, and return its step and metadata, or None if there is no file."""
        core, call = core_of(session), "CheckpointManager.restore"
        distribution = core.distribution
        agree(distribution, call)
        files = jointly(distribution, call, self._files)
        steps = {"the list of steps": repr([step for step, _ in files])}
        agree(distribution, call, steps, "Keep checkpoints in a folder that every rank can see.")
        faults = ""
        for step, path in reversed(files):
            try:
                metadata = load(session, path, strict, rename)
            except DamagedFileError as error:
                faults += f"\n  {error}"
                continue
            if faults:
                warnings.warn(f"Restored step {step}, because later files are damaged:{faults}", stacklevel=2)
            return step, metadata
        if faults:
            raise DamagedFileError(
                f"Every checkpoint in '{self.folder}' is damaged:{faults}\nTo start afresh, move them away."
            )
        return None

    def _files(self) -> list[tuple[int, Path]]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise popart_exception(f"Cannot list the checkpoints in '{self.folder}': {error.strerror}.") from None
        return sorted((int(found[1]), self.folder / name) for name in names if (found := _NAME.fullmatch(name)))

    @contextmanager
    def _tidying(self, step: int) -> Iterator[None]:
        """Clear leftovers before a save, which may need their room, and old files after it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _locked(self.folder):
                for leftover in self.folder.glob(_LEFTOVERS):
                    leftover.unlink(missing_ok=True)
                yield
                earlier = [path for other, path in reversed(self._files()) if other < step]
                for path in earlier[self.keep - 1 :] if self.keep else ():
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise popart_exception(f"Cannot keep checkpoints in '{self.folder}': {error}.") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Ranks with sessions of their own each save, and must not take another's file in progress for a leftover."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
