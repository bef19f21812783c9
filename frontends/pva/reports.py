"""The part of a Poplar profile that poprep's report can answer: what the program was compiled for."""

from __future__ import annotations

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any


class Report(SimpleNamespace):
    """A report, or a part of one. What only Poplar's compiler or an IPU could tell raises AttributeError."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This part of the report has {', '.join(vars(self))}, but no {name!r}. poprep does not lay programs out "
            "on tiles or count cycles. Its estimates of each IPU's memory and time are in report.json and report.html."
        )


class ProgramVisitor:
    """A base class that lets programs define their visitors. There are no Poplar programs to visit."""


def openReport(path: str | os.PathLike[str], debugPath: str | os.PathLike[str] = "") -> Report:
    """Open a report.json, given itself, its folder, or the profile.pop that Poplar would have written beside it."""
    from ipusim.devices import find_system
    from poprep.reports.request import FIGURES_FILE
    from poprep.reports.saved import figures_of_file

    file = Path(path)
    if file.suffix == ".pop":
        file = file.with_name(FIGURES_FILE)
    if not file.exists():
        raise FileNotFoundError(
            f"There is no '{file}', which poprep writes and reads in place of Poplar's profile.pop. To make one, run "
            """the program with POPLAR_ENGINE_OPTIONS='{"autoReport.all": "true"}'."""
        )
    figures = figures_of_file(str(file), None, {})
    chip, replicas, ipus = find_system(figures["system"]).chip, figures["replicas"], figures["ipus_per_replica"]
    target = Report(
        numReplicas=replicas,
        ipusPerReplica=ipus,
        numIPUs=replicas * ipus,
        tilesPerIpu=chip.tiles,
        tilesPerReplica=ipus * chip.tiles,
        numTiles=replicas * ipus * chip.tiles,
        bytesPerTile=chip.tile_bytes,
        bytesPerIPU=chip.memory_bytes,
        memoryPerReplica=ipus * chip.memory_bytes,
        totalMemory=replicas * ipus * chip.memory_bytes,
        clockFrequency=chip.clock_hz,
    )
    return Report(compilation=Report(name=figures["name"], target=target))
