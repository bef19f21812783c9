"""The executable files that a session's user names. HDF5 is imported only when there is one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipusim.errors import popart_exception
from popart._session.source import OnnxSource
from poprep.files.atomic import FileName
from poprep.job.agreement import agree
from poprep.job.together import jointly, write_once
from poprep.session.compilation import Compilation

if TYPE_CHECKING:
    from poprep.session.executable_file import Executable


def load(compilation: Compilation, source: OnnxSource, path: FileName, host: Mapping[str, np.ndarray]) -> None:
    """Take a file's Program. Initializers that are variables keep their values in `host`."""
    from poprep.session.executable_file import read_executable

    distribution = compilation.settings.distribution
    agree(distribution, "loadExecutable")
    executable = jointly(distribution, "loadExecutable", lambda: read_executable(path))
    if not (executable.identity and executable.program and executable.program.entries):
        raise popart_exception(
            f"'{path}' does not hold both a compiled program and PopART's metadata. Save it with "
            "compileAndExport, or with saveExecutable and savePopartMetadata, while compileEngine is on."
        )
    # The model no longer holds the first values of its variables.
    if differences := compilation.differences(executable, released=host.keys() - compilation.folded):
        raise popart_exception(
            f"The executable '{path}' was compiled for another session. These differ: {', '.join(differences)}. "
            "Create the session as it was then, or compile it with prepareDevice."
        )
    own: Any = {name: host[name] if name in host else source.model_value(name) for name in source.initializers}
    compilation.load(executable, Path(path), own)


def save(compilation: Compilation, path: FileName, executable: Executable, with_identity: bool) -> None:
    from poprep.session.executable_file import EXECUTABLE_NAME, located, write_executable

    contents = executable if with_identity else replace(executable, identity=None)
    distribution = compilation.settings.distribution
    write_once(distribution, "saveExecutable", lambda: write_executable(located(path, EXECUTABLE_NAME), contents))


def save_variables(compilation: Compilation, path: FileName, variables: dict[str, np.ndarray]) -> None:
    from poprep.session.executable_file import VARIABLES_NAME, Executable, located, write_executable

    contents = Executable(compilation.identity.hash, variables=variables)
    distribution = compilation.settings.distribution
    write_once(distribution, "saveVariables", lambda: write_executable(located(path, VARIABLES_NAME), contents))
