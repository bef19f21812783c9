"""Saving to and restoring from a folder of numbered checkpoints."""

from __future__ import annotations

import operator
import time
import weakref
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ipusim.errors import popart_exception
from ipusim.wording import first_few
from poprep.checkpoints import background
from poprep.checkpoints.folder import STEP_NAME, Health, numbered_files, run_of, score_in, set_aside
from poprep.checkpoints.loading import load_checkpoint
from poprep.checkpoints.matching import Regroup
from poprep.checkpoints.metadata import from_inline, inline
from poprep.checkpoints.saving import save
from poprep.checkpoints.selection import Only, Rename
from poprep.checkpoints.stateful import GivenExtras, checked
from poprep.checkpoints.target import constant_variables, place_of
from poprep.files.atomic import DamagedFileError, FileName, local_path, remove_leftovers
from poprep.files.container import stamp_of
from poprep.job.agreement import agree, exchange
from poprep.job.together import jointly
from poprep.session import SessionCore, core_of
from poprep_collectives.launcher import current_launch

_RESTORE = "CheckpointManager.restore"
_JOB_START = time.time() - 60  # Another rank may have got here that much earlier.


@dataclass
class _Run:
    """What ties a session, or a manager, to some of a folder's files. Only the first rank's copy is complete."""

    mark: int
    """The first step that the run saved. Each of its files has it."""
    core: weakref.ref[SessionCore] | None = None
    """The session that was restored."""
    step: int = 0
    """The step that it was restored to."""
    latest: int = 0
    later_files: dict[Path, list[int]] = field(default_factory=dict)
    """The files that the restore went back behind, with their stamps."""


_runs: weakref.WeakKeyDictionary[SessionCore, dict[Path, _Run]] = weakref.WeakKeyDictionary()
"""Each session's run in each folder, since a program may make a new manager for every call."""


class CheckpointManager:
    """Keeps a run's checkpoints in a folder, one file for each step that is saved.

    Every rank calls `save`, `wait` and `restore`, but only rank 0 needs to see the folder. A run that has not
    restored from the folder never replaces or deletes a file that was there before it.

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
        self._run: _Run | None = None
        self._constant: set[str] = set()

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
        found = Health(numbered_files(self.folder), self._constant).best(*self.best)
        return found and found[0]

    def save(
        self,
        session: Any,
        step: int,
        metadata: Any = None,
        *,
        wait: bool = True,
        only: Only = None,
        extras: GivenExtras = None,
    ) -> Path:
        """Save like `save_checkpoint`, and only then delete the files that are no longer kept. Return the new path.

        It warns if a value is not finite. After `restore` went back to an earlier step, the steps that this run has
        abandoned first move into a sub-folder, with a warning. It raises if the folder has a later step otherwise, or
        another run's file of this step.
        """
        if (step := operator.index(step)) < 0:
            raise popart_exception(f"The step is {step}, but must be 0 or more.")
        core, folder = core_of(session), self.folder.absolute()  # The program may change directory meanwhile.
        run = _runs.get(core, {}).get(folder.resolve()) or self._run or _Run(step)
        self._constant = constant_variables(core)

        def prepare() -> list[str]:
            if self.best:
                score_in(from_inline(inline(metadata)), self.best[0])  # Refuses what is no number.
            try:
                folder.mkdir(parents=True, exist_ok=True)
                remove_leftovers(folder, STEP_NAME.fullmatch)
                notes = self._abandon(run, core, step)
                self._check_room(run, core, step)
                return notes
            except OSError as error:
                raise popart_exception(f"Cannot keep checkpoints in '{self.folder}': {error}.") from None

        tidy = partial(self._tidy, folder, run.mark, step)
        self._writing = save(session, self.path(step), metadata, wait, only, extras, prepare, tidy, run.mark)
        self._join(core, run)
        return self.path(step)

    def wait(self) -> None:
        """Return once the latest save is on disk, or raise the error that stopped it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.wait()

    def restore(
        self,
        target: Any,
        step: int | None = None,
        strict: bool = True,
        rename: Rename = None,
        *,
        only: Only = None,
        cast: bool = False,
        regroup: Regroup = None,
        extras: GivenExtras = None,
    ) -> tuple[int, Any] | None:
        """Load `step`, by default the latest sound, finite one. Return it and its metadata, or None if there is none.

        The other arguments are those of `load_checkpoint`. Files that are damaged or have diverged are passed over
        with a warning. If none is left it raises, as it does if `step` names a damaged file (`DamagedFileError`).
        """
        if isinstance(step, bool | np.bool_):
            raise TypeError(f"The step must be a whole number, but it is {step}. Did you mean strict={step}?")
        step = None if step is None else operator.index(step)
        (core, distribution), faults = place_of(target), ""
        checked(extras)  # Now, although the first run has nothing to restore.
        agree(distribution, _RESTORE, {"the step": str(step)}, "Every rank must restore the same step.")
        background.join()
        files = jointly(distribution, _RESTORE, lambda: numbered_files(self.folder), once=True) or []
        names = dict(exchange(distribution, [(n, path.name) for n, path in files], _RESTORE)[distribution.ranks[0]])
        if step is not None and step not in names:
            raise popart_exception(f"'{self.folder}' has no checkpoint of step {step}. Its steps are {list(names)}.")
        self._constant = constant_variables(core) if core else set()
        health, diverged = Health(files, self._constant), []
        for found in reversed(names) if step is None else [step]:
            path = self.folder / names[found]
            bad = jointly(distribution, _RESTORE, partial(health.faults, path), once=True)
            if (bad := exchange(distribution, bad, _RESTORE)[distribution.ranks[0]]) and step is None:
                faults += f"\n  {_non_finite(f'Step {found}', bad)}"
                diverged.append(found)
                continue
            try:
                metadata = load_checkpoint(
                    target, path, strict, rename, only=only, cast=cast, regroup=regroup, extras=extras
                )
            except DamagedFileError as error:
                if step is not None:
                    raise
                faults += f"\n  {error}"
                continue
            if faults:
                background.warn(f"Restored step {found}, because later files are damaged or not finite:{faults}")
            if bad:
                background.warn(_non_finite(f"The restored step {found}", bad))
            if core:
                run = jointly(distribution, _RESTORE, partial(_resumed, core, found, files), once=True)
                self._join(core, run or _Run(found))
            return found, metadata
        if diverged:
            raise popart_exception(
                f"No sound checkpoint in '{self.folder}' is finite:{faults}\nTo start afresh, move them away. To load "
                f"one all the same, call restore(session, step={diverged[0]})."
            )
        if faults:
            raise DamagedFileError(
                f"Every checkpoint in '{self.folder}' is damaged:{faults}\nTo start afresh, move them away."
            )
        return None

    def _join(self, core: SessionCore, run: _Run) -> None:
        self._run = _runs.setdefault(core, {})[self.folder.resolve()] = run

    def _abandon(self, run: _Run, core: SessionCore, step: int) -> list[str]:
        later_files, run.later_files = run.later_files, {}
        # A run that goes on from its latest step, after another session looked at an earlier one, abandons nothing.
        if not later_files or (run.core and run.core() is not core and step > run.latest):
            return []
        aside, moved = set_aside(self.folder, later_files)
        names = ", ".join(path.name for path in moved)
        return [f"The run went back to step {run.step}, so the abandoned {names} moved to '{aside}'."] if moved else []

    def _check_room(self, run: _Run, core: SessionCore, step: int) -> None:
        """Refuse to replace another run's file, or to write one that `restore` would pass over for a later step."""
        is_new = run is not self._run and run is not _runs.get(core, {}).get(self.folder.resolve())
        taken = [
            (other, path)
            for other, path in numbered_files(self.folder)
            if other > step or (other == step and (is_new or run_of(path) not in (run.mark, None)))
        ]
        if len(core.distribution.ranks) == 1 < current_launch().size:
            # Ranks with sessions of their own each save the same steps, at their own pace.
            taken = [(other, path) for other, path in taken if _is_from_before(path, _JOB_START)]
        if taken:
            raise popart_exception(
                f"Step {step} was not saved: '{self.folder}' already has the steps {[other for other, _ in taken]}, "
                "which this run did not go on from. To resume, call restore(session) first, and to go back, "
                "restore(session, step=n). For a new run, use a new folder."
            )

    def _tidy(self, folder: Path, mark: int, step: int) -> list[str]:
        """Delete this run's earlier files that are no longer kept, and return warnings."""
        messages = []
        try:
            # A damaged file has no mark, but no run can start below a step that is there.
            own = [x for x in numbered_files(folder) if min(mark, step) <= x[0] <= step]
            own = [x for x in own if run_of(x[1]) in (mark, None)]
            health, finite = Health(own, self._constant), None
            if bad := health.faults(folder / self.path(step).name):
                finite = health.latest_finite()
                kept = f"The last finite step, {finite[0]}, is kept for `restore`." if finite else "No step is finite."
                messages.append(f"{_non_finite(f'The saved step {step}', bad)} {kept}")
            best = health.best(*self.best) if self.best else None
            if self.best and not best:
                return [
                    *messages,
                    f"No checkpoint in '{self.folder}' is the best, so all are kept: of the finite ones, none has "
                    f"metadata[{self.best[0]!r}].",
                ]
            for file in own[: -self.keep] if self.keep else ():
                if file not in (finite, best):
                    file[1].unlink(missing_ok=True)
        except (OSError, popart_exception) as error:
            messages.append(f"Step {step} was saved, but earlier files in '{self.folder}' were not deleted: {error}")
        return messages


def _resumed(core: SessionCore, step: int, files: list[tuple[int, Path]]) -> _Run:
    later = {path.absolute(): stamp_of(path) for other, path in files if other > step and path.exists()}
    return _Run(run_of(dict(files)[step]) or 0, weakref.ref(core), step, files[-1][0], later)


def _is_from_before(path: Path, moment: float) -> bool:
    try:
        return path.stat().st_mtime < moment
    except FileNotFoundError:
        return False


def _non_finite(subject: str, names: list[str]) -> str:
    return f"{subject} has non-finite values (NaN or infinity) in {first_few(map(repr, names), 3)}."
