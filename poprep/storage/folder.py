"""A folder of numbered checkpoints: listing it, and deciding which files may go. Nothing here needs a session."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.files import DamagedFileError
from poprep.storage.checkpoint_file import CheckpointFile, read_checkpoint
from poprep.storage.container import stamp_of
from poprep.storage.dtypes import is_real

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


def best_file(files: list[tuple[int, Path]], key: str, direction: str) -> tuple[int, Path] | None:
    """Return the finite checkpoint with the least ("min") or greatest ("max") score. Of equals, the earliest wins."""
    sign = 1 if direction == "min" else -1
    scores = {file: _ask(file[1], lambda x: None if x.non_finite else score_in(x.metadata, key)) for file in files}
    ranked = [(sign * score, file) for file, score in scores.items() if score is not None and not math.isnan(score)]
    return min(ranked)[1] if ranked else None


def latest_finite_file(files: list[tuple[int, Path]]) -> tuple[int, Path] | None:
    """Return the latest checkpoint that has no NaN or infinity and passes its checksums."""

    def is_usable(file: CheckpointFile) -> bool:
        if file.non_finite:
            return False
        file.container.verify()
        return True

    return next((file for file in reversed(files) if _ask(file[1], is_usable)), None)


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
        with read_checkpoint(path) as file:
            return question(file)
    except popart_exception as error:
        if path.exists() and not isinstance(error, DamagedFileError):
            raise
    return None
