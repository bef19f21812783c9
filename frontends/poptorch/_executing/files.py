"""PopTorch's executable files: poprep's own, with a pickle of what the executor needs besides the Program."""

from __future__ import annotations

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from poprep.files import write_once
from poptorch._executing.session import RecordedSession
from poptorch.poptorch_core import Error

if TYPE_CHECKING:
    from poprep.storage.executable_file import Executable

FileName = str | os.PathLike[str]

_PICKLE = "poptorch.pickle"


def write(path: FileName, session: RecordedSession, contents: dict[str, Any]) -> None:
    """Write the file, which appears whole or not at all. Every rank calls this."""
    from poprep.storage.executable_file import located, write_executable

    torch.save(contents, buffer := io.BytesIO())
    executable = replace(session.contents(), variables={_PICKLE: np.frombuffer(buffer.getbuffer(), np.uint8)})
    target = located(path, "model.poptorch")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_once(session._distribution, "saving an executable", lambda: write_executable(target, executable))


def read(path: FileName) -> tuple[Executable, dict[str, Any]]:
    """Return the executable and what was pickled with it. Like any pickle, that can run code."""
    from poprep.storage.executable_file import located, read_executable

    executable = read_executable(located(Path(path), "model.poptorch"))
    if _PICKLE not in executable.variables:
        raise Error(f"'{path}' was not written by PopTorch. Save one with compileAndExport.")
    return executable, torch.load(io.BytesIO(executable.variables[_PICKLE].tobytes()), weights_only=False)
