"""The Report, and making one for a session."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ipusim.cost import estimate
from ipusim.devices import find_system
from ipusim.program import Program
from poprep.files import replacing
from poprep.reporting.figures import figures_of
from poprep.reporting.page import page
from poprep.reporting.text import as_text
from poprep.reporting.trace import chrome_trace
from poprep.session import SessionCore

FileName = str | os.PathLike[str]


class Report:
    """Each key of `to_dict()` is also an attribute. Figures are for one replica, in one `run` of the session."""

    variable_bytes: int
    peak_bytes: list[int]
    remote_bytes: int
    collective_bytes: int
    flops: list[int]
    step_seconds: float

    def __init__(
        self, program: Program, system: str | None = None, *, name: str = "", ranks: int = 1, architecture: str = "ipu2"
    ) -> None:
        self._estimate = estimate(program, None if system is None else find_system(system), ranks, architecture)
        self._figures = figures_of(self._estimate, program, name)
        vars(self).update(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """A new dict of plain data, which `json` can write."""
        return json.loads(json.dumps(self._figures))

    def to_json(self, path: FileName) -> Path:
        return _write(path, json.dumps(self._figures, indent=1))

    def to_html(self, path: FileName) -> Path:
        """Write one page that needs no other file, no script and no network."""
        return _write(path, page(self._figures, self._estimate))

    def to_trace(self, path: FileName) -> Path:
        """Write the estimated timeline in Chrome's trace format, which Perfetto opens."""
        return _write(path, json.dumps(chrome_trace(self._estimate)))

    def __str__(self) -> str:
        return as_text(self._figures)

    __repr__ = __str__


def report(session: Any, system: str | None = None) -> Report:
    """Report on a PopART or PopXL session, without running it. No other rank needs to make this call.

    `system` is a name such as "bow-pod64" or "ipu-pod16". By default it is a Bow Pod64, or the larger Pod or other
    chip that the session's replicas and device call for.
    """
    if not isinstance(core := getattr(session, "_core", None), SessionCore):
        raise TypeError(f"Expected a PopART or PopXL session, but got {type(session).__name__}.")
    name, ranks = getattr(session, "_name", ""), core.distribution.layout.ranks
    return Report(core.program, system, name=name, ranks=ranks, architecture=session._device.ipuVersion)


def _write(path: FileName, text: str) -> Path:
    target = Path(path).expanduser()
    with replacing(target) as temporary:
        temporary.write_text(text, encoding="utf-8")
    return target
