"""The Report, and making one for a session."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ipusim.cost import Calibration, estimate
from ipusim.program import Program
from poprep.files.atomic import FileName, write_text
from poprep.reports.comparison import comparison_table
from poprep.reports.figures import figures_of
from poprep.reports.page import page
from poprep.reports.poster import poster
from poprep.reports.systems import SystemChoice, chosen_system
from poprep.reports.text import as_text, table_as_text
from poprep.reports.trace import chrome_trace
from poprep.session import SessionCore
from poprep.session.protocol import FrontEnd, Session, core_of


class Report:
    """What one replica needs for one `run` of a session: memory, traffic, FLOPs and estimated time.

    `poprep.report` makes one. Print it for a table. Each key of `to_dict()` is also an attribute.
    """

    variable_bytes: int
    peak_bytes: list[int]
    remote_bytes: int
    collective_bytes: int
    flops: list[int]
    step_seconds: float
    expected_step_seconds: float

    def __init__(
        self,
        program: Program,
        system: SystemChoice | None = None,
        *,
        name: str = "",
        ranks: int = 1,
        architecture: str = "ipu2",
        front_end: FrontEnd = "popart",
    ) -> None:
        self._estimate = estimate(program, None if system is None else chosen_system(system), ranks, architecture)
        self._figures = figures_of(self._estimate, program, name, front_end)
        vars(self).update(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return every figure in a new dict of plain data, which `json` can write."""
        return json.loads(json.dumps(self._figures))

    def to_json(self, path: FileName) -> Path:
        """Write `to_dict()` to a file, which `poprep report` can show or compare, and return its path."""
        return write_text(path, json.dumps(self._figures, indent=1))

    def to_html(self, path: FileName) -> Path:
        """Write one page that needs no other file, no script and no network."""
        return write_text(path, page(self._figures, self._estimate))

    def to_svg(self, path: FileName) -> Path:
        """Write one picture with the main figures, the fullest IPUs' memory and the timeline."""
        return write_text(path, poster(self._figures, self._estimate))

    def to_trace(self, path: FileName) -> Path:
        """Write the lower bound's timeline in Chrome's trace format, which Perfetto opens."""
        return write_text(path, json.dumps(chrome_trace(self._estimate)))

    def against(self, other: Report) -> str:
        """Return a table with the main figures of this report and of `other` side by side."""
        return table_as_text(comparison_table(self._figures, other._figures))

    def expected_seconds(self, calibration: Calibration) -> float:
        """Return what `expected_step_seconds` would be under other constants, such as those of your own fit."""
        return self._estimate.expected_with(calibration).seconds

    def __str__(self) -> str:
        return as_text(self._figures)

    __repr__ = __str__


def report(session: Session, system: SystemChoice | None = None) -> Report:
    """Report on a PopART or PopXL session or a compiled PopTorch model, without running it or calling other ranks.

    `system` is a name such as "bow-pod64" or "ipu-pod16", or your own description of chips and links, as a dict or a
    JSON file: for example {"like": "bow-pod64", "links": {"ipu-link": 128e9}}. By default it is a Bow Pod64, or the
    larger Pod or other chip that the session's replicas and device call for. A system that is unknown, wrongly
    described or too small raises ValueError.
    """
    core = core_of(session)
    return report_on_core(core, system, core.traits.name)


def report_on_core(core: SessionCore, system: SystemChoice | None, name: str) -> Report:
    """Report on the session that `core` belongs to, under the title `name`."""
    ranks, traits = core.distribution.layout.ranks, core.traits
    return Report(
        core.program, system, name=name, ranks=ranks, architecture=traits.architecture, front_end=traits.front_end
    )
