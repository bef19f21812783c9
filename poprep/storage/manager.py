"""Saving to and restoring from a folder of numbered checkpoints."""

from __future__ import annotations

import operator
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ipusim.errors import popart_exception
from poprep.files import DamagedFileError, FileName, jointly, local_path, remove_leftovers
from poprep.session import SessionCore, core_of
from poprep.session.agreement import agree, exchange
from poprep.storage import background
from poprep.storage.checkpoint_file import read_checkpoint
from poprep.storage.container import stamp_of
from poprep.storage.folder import STEP_NAME, best_file, latest_finite_file, numbered_files, score_in, set_aside
from poprep.storage.loading import load
from poprep.storage.matching import Regroup, Request
from poprep.storage.metadata import from_inline, inline
from poprep.storage.saving import save
from poprep.storage.selection import Only, Rename

_RESTORE = "CheckpointManager.restore"


@dataclass(frozen=True)
class _Rewind:
    """A session was restored to `step` although the folder had later ones."""

    core: weakref.ref[SessionCore]
    step: int
    latest: int
    later_files: dict[Path, list[int]]
    """With their stamps."""


class CheckpointManager:
    """Keeps a run's checkpoints in a folder, one file for each step that is saved.

    Every rank calls `save`, `wait` and `restore`, but only rank 0 needs to see the folder.

    Args:
        keep: how many of the latest checkpoints to keep, or None for all. If none of those is finite, the last
            finite one is kept too.
        best: a metadata key and "min" or "max", such as ("loss", "min"). The best checkpoint by it is kept too.
    """

    def __init__(
        self, folder: FileName, keep: int | None = 3, *, best: tuple[str, Literal["min", "max"]] | None = None
    ) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise popart_exception(f"keep is {keep}, but must be at least 1, or None to keep every checkpoint.")
        if best is not None and not (isinstance(best, tuple | list) and len(best) == 2 and best[1] in ("min", "max")):
            raise popart_exception(f"best is {best!r}. Give a metadata key and 'min' or 'max', as in ('loss', 'min').")
        self.folder = local_path(folder)
        self.keep, self.best = keep, best
        self._writing: background.BackgroundSave | None = None
        self._rewind: _Rewind | None = None

    def path(self, step: int) -> Path:
        """Return where a step's checkpoint is, or would be."""
        return self.folder / f"step-{step:09}.h5"

    def steps(self) -> list[int]:
        """Return the steps that have a file, in ascending order. One that is still being written is not among them."""
        return [step for step, _ in numbered_files(self.folder)]

    def best_step(self) -> int | None:
        """Return the step of the best finite checkpoint, or None if none has the metadata key that `best` names."""
        if self.best is None:
            raise popart_exception("This manager has no best step. Create it with, say, best=('loss', 'min').")
        found = best_file(numbered_files(self.folder), *self.best)
        return found and found[0]

    def save(self, session: Any, step: int, metadata: Any = None, *, wait: bool = True) -> Path:
        """Save like `save_checkpoint`, and only then delete the files that are no longer kept. Return the new path.

        It warns if a value is not finite. After `restore` went back to an earlier step, the steps that this run has
        abandoned first move into a sub-folder, with a warning.
        """
        if (step := operator.index(step)) < 0:
            raise popart_exception(f"The step is {step}, but must be 0 or more.")
        core, folder = core_of(session), self.folder.absolute()  # The program may change directory meanwhile.

        def prepare() -> list[str]:
            if self.best:
                score_in(from_inline(inline(metadata)), self.best[0])  # Refuses what is no number.
            try:
                folder.mkdir(parents=True, exist_ok=True)
                remove_leftovers(folder, STEP_NAME.fullmatch)
                return self._abandon(core, step)
            except OSError as error:
                raise popart_exception(f"Cannot keep checkpoints in '{self.folder}': {error}.") from None

        writing = save(core, self.path(step), metadata, wait, prepare, lambda bad: self._tidy(folder, step, bad))
        self._writing, self._rewind = writing, None
        return self.path(step)

    def wait(self) -> None:
        """Return once the latest save is on disk, or raise the error that stopped it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.wait()

    def restore(
        self,
        session: Any,
        step: int | None = None,
        strict: bool = True,
        rename: Rename = None,
        *,
        only: Only = None,
        cast: bool = False,
        regroup: Regroup = None,
    ) -> tuple[int, Any] | None:
        """Load `step`, by default the latest sound one. Return the step and its metadata, or None if there is no file.

        The other arguments are those of `load_checkpoint`. Damaged files are passed over with a warning, unless all
        are damaged or `step` names one: that raises `DamagedFileError`.
        """
        if isinstance(step, bool | np.bool_):  # The released order of arguments was (session, strict, rename).
            step, strict, rename = None, bool(step), rename if strict is True else strict  # type: ignore[assignment]
        step = None if step is None else operator.index(step)
        core, request = core_of(session), Request(strict, rename, only, cast, regroup)
        distribution, faults = core.distribution, ""
        agree(distribution, _RESTORE, {"the step": str(step)}, "Every rank must restore the same step.")
        background.join()
        files = jointly(distribution, _RESTORE, lambda: numbered_files(self.folder), once=True) or []
        names = dict(exchange(distribution, [(n, path.name) for n, path in files], _RESTORE)[distribution.ranks[0]])
        if step is not None and step not in names:
            raise popart_exception(f"'{self.folder}' has no checkpoint of step {step}. Its steps are {list(names)}.")
        for found in reversed(names) if step is None else [step]:
            try:
                metadata = load(session, self.folder / names[found], request)
            except DamagedFileError as error:
                if step is not None:
                    raise
                faults += f"\n  {error}"
                continue
            if faults:
                background.warn(f"Restored step {found}, because later files are damaged:{faults}")
            background.conclude(distribution, _RESTORE, partial(self._restored, core, found, files, step is not None))
            return found, metadata
        if faults:
            raise DamagedFileError(
                f"Every checkpoint in '{self.folder}' is damaged:{faults}\nTo start afresh, move them away."
            )
        return None

    def _restored(self, core: SessionCore, step: int, files: list[tuple[int, Path]], was_chosen: bool) -> list[str]:
        """Note what a later save will abandon, and return warnings. Only the first rank has `files`."""
        self._rewind = None
        if not files:
            return []
        if was_chosen:
            later = {path.absolute(): stamp_of(path) for other, path in files if other > step}
            self._rewind = _Rewind(weakref.ref(core), step, files[-1][0], later)
        with read_checkpoint(dict(files)[step]) as file:
            # Version 1 has no list of them, and reading such a file once more is not worth a warning.
            bad = file.container.manifest.get("non_finite")
        return [_non_finite(f"The restored step {step}", bad, latest_finite_file(files))] if bad else []

    def _abandon(self, core: SessionCore, step: int) -> list[str]:
        rewind = self._rewind
        # A run that goes on from its latest step, after another session looked at an earlier one, abandons nothing.
        if not rewind or (rewind.core() is not core and step > rewind.latest):
            return []
        aside, moved = set_aside(self.folder, rewind.later_files)
        names = ", ".join(path.name for path in moved)
        return (
            [f"The run went back to step {rewind.step}, so the abandoned {names} moved to '{aside}'."] if moved else []
        )

    def _tidy(self, folder: Path, step: int, non_finite: list[str]) -> list[str]:
        """Delete the earlier files that are no longer kept, and return warnings."""
        files, messages = numbered_files(folder), []
        run = [file for file in files if file[0] <= step]
        if later := [other for other, _ in files if other > step]:
            messages.append(
                f"Step {step} was saved in '{self.folder}', which also has the steps {later}. `restore` prefers those "
                "if they are sound: delete them, or use a new folder for a new run."
            )
        try:
            finite = latest_finite_file(run) if non_finite else None
            best = best_file(run, *self.best) if self.best else None
            if non_finite:
                messages.append(_non_finite(f"The saved step {step}", non_finite, finite))
            elif self.best and not best:
                messages.append(f"No checkpoint in '{self.folder}' is the best: none has metadata[{self.best[0]!r}].")
            for file in run[: -self.keep] if self.keep else ():
                if file not in (finite, best):
                    file[1].unlink(missing_ok=True)
        except (OSError, popart_exception) as error:
            messages.append(f"Step {step} was saved, but earlier files in '{self.folder}' were not deleted: {error}")
        return messages


def _non_finite(subject: str, names: list[str], finite: tuple[int, Path] | None) -> str:
    shown = ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    way_back = f"The last finite step is kept: restore(session, step={finite[0]})." if finite else "No step is finite."
    return f"{subject} has non-finite values (NaN or infinity) in {shown}. {way_back}"
