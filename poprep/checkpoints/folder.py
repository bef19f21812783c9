"""A folder of numbered checkpoints: listing it, and deciding which files may go. Nothing here needs a session."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.checkpoint_file import CheckpointFile, open_checkpoint
from poprep.files.atomic import DamagedFileError
from poprep.files.container import stamp_of
from poprep.files.dtypes import is_real

STEP_NAME = re.compile(r"step-(\d+)\.h5")


def numbered_files(folder: Path) -> list[tuple[int, Path]]:
    """Return each checkpoint's step and path, in ascending order. A missing folder has none."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise popart_exception(f"Cannot list the checkpoints in '{folder}': {error.strerror}.") from None
    return sorted((int(found[1]), folder / name) for name in names if (found := STEP_NAME.fullmatch(name)))


def score_in(metadata: Any, key: str) -> float | None:
    """Return the number under `key`, or None if there is no such key. Any other value raises `popart_exception`."""
    if not isinstance(metadata, Mapping) or (value := metadata.get(key)) is None:
        return None
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and is_real(value.dtype):
        return float(value.item())
    raise popart_exception(
        f"The best checkpoint is chosen by metadata[{key!r}], which must be one number, not {value!r:.80}."
    )


def run_of(path: Path) -> int | None:
    """Return the mark of the run that saved a checkpoint, or None if the file is damaged or gone."""
    return _ask(path, lambda file: file.run)


class Health:
    """Which of a run's checkpoints have diverged.

    A weight that has a NaN or an infinity in every one of them, such as a mask, has it by design. The exceptions are
    optimizer state, and anything but minus infinity in a weight that the run changes.
    """

    def __init__(self, files: list[tuple[int, Path]], constant: Collection[str] = ()) -> None:
        """`constant` names the variables that the run is known never to change."""
        self.files, self._constant = files, constant
        self._non_finite = cache(lambda path: _ask(path, lambda file: file.non_finite))
        self._names = cache(lambda path: _ask(path, lambda file: set(file.listed)) or set())

    def faults(self, path: Path) -> list[str]:
        """Return the tensors that show that this checkpoint has diverged."""

        def is_fault(file: CheckpointFile, name: str) -> bool:
            finite = (x for _, x in self.files if name not in (self._non_finite(x) or ()) and name in self._names(x))
            if file.listed[name].role != "weight" or any(finite):
                return True
            if name in self._constant:
                return False
            rows = file.per_replica(name)
            values = file[name] if rows is None else rows
            return bool((~np.isfinite(values) & (values != -np.inf)).any())

        names = self._non_finite(path)
        return (names and _ask(path, lambda file: [name for name in names if is_fault(file, name)])) or []

    def best(self, key: str, direction: str) -> tuple[int, Path] | None:
        """Return the finite checkpoint with the least ("min") or greatest ("max") score. Of equals, the earliest."""
        sign = 1 if direction == "min" else -1
        scores = {file: _ask(file[1], lambda x: score_in(x.metadata, key)) for file in self.files}
        ranked = [(sign * score, file) for file, score in scores.items() if score is not None and not math.isnan(score)]
        return next((file for _, file in sorted(ranked) if not self.faults(file[1])), None)

    def latest_finite(self) -> tuple[int, Path] | None:
        """Return the latest checkpoint that has not diverged, and that passes its checksums."""

        def is_sound(file: CheckpointFile) -> bool:
            file.container.verify()
            return True

        return next((x for x in reversed(self.files) if not self.faults(x[1]) and _ask(x[1], is_sound)), None)


def set_aside(folder: Path, stamps: Mapping[Path, list[int]]) -> tuple[Path, list[Path]]:
    """Move those of the files that still have these stamps into a new sub-folder. Return it, and what was moved."""
    aside = next(path for number in itertools.count(1) if not (path := folder / f"abandoned-{number}").exists())
    moved = []
    for path, stamp in stamps.items():
        with suppress(FileNotFoundError):  # Ranks with sessions of their own all do this, in one folder.
            if stamp_of(path) == stamp:
                aside.mkdir(exist_ok=True)
                path.rename(aside / path.name)
                moved.append(path)
    return aside, moved


def _ask(path: Path, question: Callable[[CheckpointFile], Any]) -> Any:
    """The answer is None if the file is damaged or gone. One that cannot be opened may yet matter, so that raises."""
    try:
        with open_checkpoint(path) as file:
            return question(file)
    except popart_exception as error:
        if path.exists() and not isinstance(error, DamagedFileError):
            raise
    return None
