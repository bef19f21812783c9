"""The program's side of `poprep report -- COMMAND`: its first session writes the report, and the process ends.

The two processes share a folder with the files that are named here.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from ipusim.errors import popart_exception
from poprep.reports.reports import Report, report_on_core
from poprep.session import SessionCore

REQUEST_FILE, FIGURES_FILE, ERROR_FILE = "request.json", "report.json", "error.txt"
_STOPPED = 3
"""The program's exit status. It is not 0, so that a shell script does not go on as if training had ended."""

Outputs = Mapping[str, str]
"""An absolute path for each wanted form of a report: "html", "svg" or "trace"."""


def report_and_exit(core: SessionCore, folder: Path) -> NoReturn:
    """Write the files that the request in `folder` asks for, and end this process."""
    request = json.loads((folder / REQUEST_FILE).read_text())
    # A shell script may start several programs. The first one counts.
    if not (folder / FIGURES_FILE).exists() and not (folder / ERROR_FILE).exists():
        try:
            report = report_on_core(core, request["system"], request["name"])
            write_outputs(report, request["outputs"])
            report.to_json(folder / FIGURES_FILE)
        except popart_exception as error:
            (folder / ERROR_FILE).write_text(str(error), encoding="utf-8")
    sys.stdout.flush()
    sys.stderr.flush()
    # An exception would run the program's `finally` blocks and exit handlers, which may save the absent weights.
    os._exit(_STOPPED)


def write_outputs(report: Report, outputs: Outputs) -> None:
    """Write the report in each of the wanted forms."""
    writers = {"html": report.to_html, "svg": report.to_svg, "trace": report.to_trace}
    for form, path in outputs.items():
        writers[form](path)
